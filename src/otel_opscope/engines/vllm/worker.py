"""Times a worker's steps: from `execute_model`, through `sample_tokens`, to the result."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from otel_opscope.engines.interface import (
    Host,
    Step,
    add_upkeep,
    drop,
    fault,
    guarded,
    host_now,
    is_enabled,
    now,
)
from otel_opscope.engines.scheduler import MAX_IN_FLIGHT, Batch, Flight
from otel_opscope.engines.vllm.batches import features, note_on

if TYPE_CHECKING:
    from otel_opscope.engines.torch.passes import Pass
    from otel_opscope.engines.vllm.model import WorkersModel


class Worker:
    """The steps of the one worker that records, whether its engine is in this process or not."""

    def __init__(self, name: str) -> None:
        self._counted = Host.model(name)
        self.flight = Flight()
        self.ends_own_steps = True
        """An engine in this process ends them instead, once it knows their tokens."""
        self.next_batch: tuple[int, Batch] | None = None
        """The batch that such an engine has just scheduled, with its number."""
        self._untold: dict[int, Step] = {}
        """Steps whose tokens an engine in another process has yet to tell us."""
        self._model: WorkersModel | None = None
        self._number = 0
        self._issuing: Step | None = None
        self._pass: Pass | None = None

    def watch(self, worker: Any, config: Any) -> None:
        from otel_opscope.engines.vllm.model import WorkersModel

        runner = getattr(worker, "model_runner", None)
        self._model = WorkersModel(worker.get_model(), self._counted.name, config, runner)

    def execute(self, execute_model: Callable[[], Any], scheduled: Any) -> Any:
        since_ns = host_now()
        try:
            self._begin(scheduled)
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)
        try:
            result = execute_model()
        except BaseException as error:
            self._failed(error)
            raise
        if self._issuing and self._model:  # only now has the runner loaded the batch's adapters
            since_ns = host_now()
            try:
                self._model.charge_batch(self._issuing, scheduled)
            except Exception as error:
                features.failed("step_cost", error)
            add_upkeep(since_ns)
        if result is not None:
            self._await(result)
        elif self._issuing:  # `sample_tokens` comes next, perhaps after an older step's result
            self.flight.issue(None, now())
        return result

    def sample(self, sample_tokens: Callable[[], Any]) -> Any:
        if self._issuing:
            self.flight.issue(self._issuing, now())
            if self._pass:
                with guarded:
                    self._pass.forward_returned(samples=True)
        try:
            result = sample_tokens()
        except BaseException as error:
            self._failed(error)
            raise
        self._await(result)
        return result

    def _begin(self, scheduled: Any) -> None:
        if self._issuing:
            self._issued()
        given, self.next_batch = self.next_batch, None
        if self.ends_own_steps:
            given = self._hear(scheduled)
        if not (given and is_enabled()):
            return
        self._number, batch = given
        self._issuing = step = batch.begin(self._counted)
        self.flight.add(self._number, step, True)
        if self.ends_own_steps and batch.sequences:
            self._untold[self._number] = step
            if len(self._untold) > MAX_IN_FLIGHT:
                del self._untold[next(iter(self._untold))]
                drop("tokens", "never_told")
        if (model := self._model) and not model.passes_over(step):
            self._pass = model.begin(step, scheduled)

    def _hear(self, scheduled: Any) -> tuple[int, Batch] | None:
        """Reads the note of an engine in another process."""
        if (note := note_on(scheduled)) is None:  # we could not reach the scheduler
            return (self._number + 1, Batch("forward")) if scheduled.num_scheduled_tokens else None
        for tokens in note.earlier:
            if told := self._untold.pop(tokens.batch, None):
                told.learn_tokens(tokens.input, tokens.output)
        return note.batch and (note.number, note.batch)

    def _failed(self, error: BaseException) -> None:
        with guarded:
            if self._issuing:
                self._issued()
                self._untold.pop(self._number, None)
                self.flight.answered(self._number, now(), error)

    def _issued(self) -> None:
        """The host has done its part of the batch."""
        step, self._issuing = self._issuing, None
        if running := self._pass:
            self._pass = None
            running.end()
        if step:
            step.stop_issuing()
        self.flight.issue(None, now())

    def _await(self, result: Any) -> None:
        if not self._issuing:
            return
        try:
            self._issued()
            if self.ends_own_steps and hasattr(result, "get_output"):
                _when_fetched(result, self.flight, self._number)
            elif self.ends_own_steps:
                self.flight.answered(self._number, now())
        except Exception as error:
            fault(error)


def _when_fetched(pending: Any, flight: Flight, batch: int) -> None:
    """Ends a step when vLLM has waited for the device in `get_output`, so we never have to."""
    # Weak, or a cycle would keep the output's device memory until the next collection.
    get_output = weakref.WeakMethod(pending.get_output)

    def get_output_and_end_step() -> Any:
        failure = None
        try:
            return get_output()()  # type: ignore[misc]
        except BaseException as error:
            failure = error
            raise
        finally:
            with guarded:
                flight.answered(batch, now(), failure)

    pending.get_output = get_output_and_end_step
