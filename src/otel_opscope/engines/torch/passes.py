"""Times one call of an instrumented model that is not a plain step of its own.

Such a *pass* is a step that is due or detailed, or part of a step that its caller opened.
"""

import threading
from contextvars import ContextVar
from typing import Any, ClassVar
from weakref import ref

from torch import nn

from otel_opscope.engines.interface import (
    Call,
    Host,
    Op,
    Step,
    after_fork,
    guarded,
    now,
    op_timer,
    open_step,
    patch_lock,
)
from otel_opscope.engines.torch.compilation import recompiling_raises
from otel_opscope.engines.torch.compiled.passes import CompiledCode, CompiledPass
from otel_opscope.engines.torch.config_checks import notice_waste
from otel_opscope.engines.torch.cuda.passes import DevicePass, why_untimed
from otel_opscope.engines.torch.eager.costing import sampling_timer
from otel_opscope.engines.torch.eager.functions import active_probes
from otel_opscope.engines.torch.eager.inline_ops import InlineOps
from otel_opscope.engines.torch.eager.probes import Plan, Probes
from otel_opscope.engines.torch.step_costs.learner import CostLearner
from otel_opscope.engines.torch.step_costs.seen_shapes import Shapes
from otel_opscope.ops.step_cost import Work

_running: ContextVar["Pass | None"] = ContextVar("opscope_pass", default=None)
_probing: dict["Pass", int] = {}  # by whose thread
_UNNAMED, _SAMPLING = (op_timer(Op(brick)) for brick in ("Unattributed", "Sampling"))


def can_generate(module: nn.Module) -> bool:
    """Whether the module has transformers' `generate`."""
    return hasattr(type(module), "_get_stopping_criteria")


class InstrumentedModel:
    """What we keep for a model that we time. It holds the model only weakly."""

    everything: ClassVar[set["InstrumentedModel"]] = set()
    """Each stays for as long as its model lives, even if the model's entry is overwritten."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self.model = ref(model, lambda _: self.everything.discard(self))
        self.rename(name)
        self.generates = any(map(can_generate, model.modules()))
        self.probes, self.compiled_code = Probes(model), CompiledCode(model)
        self.learner = CostLearner(model, self.compiled_code.survey)
        self.compiled_on: int | None = None
        """The thread that last ran it compiled."""
        self.modules: list[ref[nn.Module]] = []
        """Those that hold an entry."""
        InstrumentedModel.everything.add(self)

    def rename(self, name: str) -> None:
        self.name, self.counted = name, Host.model(name)
        self.generation_steps = self.counted.steps("prefill"), self.counted.steps("decode")

    def includes(self, other: "InstrumentedModel", module: nn.Module) -> bool:
        return other is self or self.probes.includes(module)


def running_pass() -> "Pass | None":
    """The innermost pass that is running. A plain step has none until somebody asks."""
    if (running := _running.get()) is not None and not running.ended:
        return running
    step = open_step()
    while step is not None and step.owner is None:
        step = step.outer
    if step is None or isinstance(step.owner, Pass):
        return None if step is None else step.owner
    running = Pass(step.owner)
    running.step, running.kind, running.owns_step = step, step.kind, True
    return running


class Pass:
    """Times one call of a model: it opens or joins a step, places probes, and charges the cost.

    `end` undoes as much as `begin` did, so an interrupt leaks nothing.
    """

    ended = owns_step = counts_prompt = is_plain = _shares = False
    step: Step | None = None
    kind = ""
    padding_tokens: int | None = None
    drafts: tuple[int | None, int | None] = None, None
    """How many were accepted, and how many rejected."""
    work: Work | None = None
    shapes: Shapes | None = None
    """Its cost is that of its `work`, or else of its arguments' `shapes`."""
    has_cost = True
    """False if it did work that neither of those tells of."""
    is_whole_model = True
    """False while the model drafts for itself with only its first layers."""
    is_charged_elsewhere = False
    """Whether a scheduler knows its work, and charges the step."""
    _first_call: int | None = None
    """Where its calls begin among its step's, if they have costs."""
    plan: Plan | None = None  # only while the probes are held
    _ops: InlineOps | None = None
    graphs: CompiledPass | None = None
    _compiled_call: Call | None = None
    _has_planned = False
    _outer_probes: Any = None
    device: DevicePass | None = None
    _outer: "Pass | None" = None
    _whole: Call | None = None
    _sampling: Call | None = None

    def __init__(self, instrumented: InstrumentedModel) -> None:
        self.instrumented = instrumented

    def begin_plain(self, kind: str, sequences: int | None, context_tokens: int | None) -> bool:
        """Opens a plain step on the host. False if the step is not plain, and `begin` is needed."""
        self.step = step = self.instrumented.counted.steps(kind).begin_plain(self, now())
        if step is not None:
            self.kind, self.owns_step, self.is_plain = kind, True, True
            step.sequences, step.context_tokens = sequences, context_tokens
        return self.is_plain

    def begin(
        self,
        kind: str,
        sequences: int | None,
        context_tokens: int | None,
        on_host: bool,
        compiled: bool,
    ) -> None:
        """Opens or joins a step, and gets ready to time its bricks if it is to be detailed.

        With `compiled`, all that runs until `forward_returned` is a call of compiled code.

        Without it, the modules that Python calls are bricks, as are any compiled graphs' kernels.
        """
        instrumented, step, outer = self.instrumented, open_step(), running_pass()
        self.kind, self._outer = kind, _running.get()
        if step is None or (outer and outer.owns_step):
            # What another model's pass calls is not what the request gets.
            self.owns_step = True
            step = self.step = instrumented.counted.steps(kind).begin(() if outer else None)
            step.sequences, step.context_tokens = sequences, context_tokens
        elif outer:
            outer.has_cost = False
        self.step = step
        _running.set(self)
        step.scope.engine = step.scope.engine or "torch"
        if compiled:
            instrumented.compiled_on, step.scope.is_compiled = threading.get_ident(), True
        if not on_host and (model := instrumented.model()) is not None:
            self.device = DevicePass(step, model, instrumented.compiled_code if compiled else None)
            if compiled and step.is_due:
                instrumented.compiled_code.why_unseen = why_untimed()
        if step.weight is None:
            self._has_planned = True
            is_blind = compiled and not self.device and not self._may_see_kernels(step)
            step.weight = 0 if is_blind else self.device.plan() if self.device else step.plan()
        probing_ns = 0
        if step.weight and not compiled:
            probing_ns -= now()
            with guarded:
                self._hold_probes(on_host)
            probing_ns += now()
            if self.plan is None and self.owns_step:
                step.weight = 0
        if step.weight and on_host and (compiled or self.plan):
            probing_ns -= now()
            with guarded:
                expects = self.plan.survey.has_compiled if self.plan else True
                costed = self.plan.costed if self.plan else ()
                self.graphs = CompiledPass(step, instrumented.compiled_code, expects, costed)
                self.graphs.start()
            probing_ns += now()
        is_due = step.is_due or self.plan or instrumented.learner.learnt_for is None
        if is_due and self.is_whole_model:
            probing_ns -= now()
            with guarded:
                self._review_model()
            probing_ns += now()
        if self.owns_step:
            step.start_after(probing_ns)
        elif probing_ns:
            step.add_overhead(probing_ns)
        if not compiled and (plan := instrumented.probes.plan):
            self._whole = plan.unattributed._begin(step.weight if self.plan else 0)
        elif self.graphs:
            self._whole = self._compiled_call = _UNNAMED._begin(step.weight)
        if self.device:
            self.device.begin()

    def _may_see_kernels(self, step: Step) -> bool:
        return not step.is_due or self.instrumented.compiled_code.is_worth_a_look(self.kind)

    def begin_unseen(
        self, kind: str, sequences: int | None, context_tokens: int | None, start_ns: int
    ) -> None:
        """Opens a step for a forward that has already run, by a way that went round us."""
        self.step, self._outer = open_step(), _running.get()
        if self.step is None:
            self.owns_step = True
            step = self.step = self.instrumented.counted.steps(kind).begin(None, start_ns)
            step.sequences, step.context_tokens, step.weight = sequences, context_tokens, 0

    def forward_again(self) -> None:
        """Resumes timing for another forward in the same step, as after an encoder."""
        self._end_sampling()
        self._share(True)
        if self.graphs and self.step and self.step.weight:
            self.graphs.start()
            if not (self.plan or self._whole):
                self._whole = self._compiled_call = _UNNAMED._begin(self.step.weight)
        if self.device:
            self.device.forward_again()

    def forward_returned(self, *, samples: bool, result: object = None) -> None:
        """Pauses timing. With `samples`, the time until the next call is the brick `Sampling`."""
        if self.device:
            self.device.forward_returned(samples)
        if self.graphs:
            self.graphs.stop()
        if self.plan and self._whole:
            self._share(False)  # a logits processor may run compiled code that guards on them
            if samples:
                timer = sampling_timer(result) if self.plan.survey.on_host else None
                self._sampling = (timer or self.plan.sampling)._begin(self._whole.weight)
        elif (call := self._compiled_call) and self._end_compiled_call() and samples:
            self._sampling = (sampling_timer(result) or _SAMPLING)._begin(call.weight)

    def _end_compiled_call(self) -> bool:
        """Ends the brick round a compiled call, named for what ran. False if no kernel was seen."""
        call, graphs, step = self._compiled_call, self.graphs, self.step
        self._whole = self._compiled_call = None
        if not (call and graphs and step):
            return False
        inside = (step.calls or [])[graphs.first_call + 1 :]
        has_bricks = any(each.timer.origin and each.weight > 0 for each in inside)
        if has_bricks:
            if not self.is_charged_elsewhere:  # a server's pass also holds its runner's own code
                call._count_as(graphs.timer_of_rest(call) or call.timer)
        elif self._has_planned:
            call._count_as(None)
            step.weight = 0
        call.end()
        code = self.instrumented.compiled_code
        earlier = code.why_unseen
        code.note_look(self.kind, "" if has_bricks else graphs.why_hidden or code.why_no_graph())
        if code.why_unseen != earlier:
            self._notice_waste()
        return has_bricks

    def end_bricks(self) -> None:
        """Ends every open brick, and takes the probes away. The step stays open."""
        if device := self.device:
            self.device = None
            device.end(self.owns_step)
        if self._sampling:
            self._end_sampling()
        if self._compiled_call:
            self._end_compiled_call()
        if self.graphs:
            self.graphs.stop()
            self.graphs.withdraw_if_compiled()
        if whole := self._whole:
            self._whole = None
            whole.end()
        if self.plan and self.step:
            start_ns = now()
            self.release_probes()
            active_probes.set(self._outer_probes)
            self.step.add_overhead(now() - start_ns)

    def release_probes(self) -> None:
        self._share(False)
        self.plan = None
        del _probing[self]
        self.instrumented.probes.release()

    def add_tokens(self, input: int, output: int) -> None:
        if self.step and (self.owns_step or not self.step.ended):
            self.step.imply_tokens(input, output)

    def add_prompt(self, tokens: int, context_tokens: int | None) -> None:
        """Adds the tokens that a device counted for us, perhaps after the step was counted."""
        if step := self.step:
            if self.owns_step and context_tokens is not None:
                step.set_context(context_tokens)
            step.imply_tokens(tokens, 0)

    def end(self, error: BaseException | None = None) -> None:
        if not (self.ended or self.is_plain):
            _running.set(self._outer)
            if self._whole or self.plan or self.device or self.graphs:
                with guarded:
                    self.end_bricks()
            self._outer = None
        if (step := self.step) and not (self.ended or step.ended or self.is_charged_elsewhere):
            with guarded:
                self._charge(step, error is None and self.has_cost and self.is_whole_model)
        if ops := self._ops:
            self._ops, plan = None, self.instrumented.probes.plan
            if plan and error is None and not (ops.were_any or ops.is_cut_short):
                plan.quiet_kinds.add(self.kind)
        self.ended, self.graphs = True, None
        if step and self.owns_step:
            accepted, rejected = self.drafts
            step.end(
                error=error,
                padding_tokens=self.padding_tokens,
                accepted_drafts=accepted,
                rejected_drafts=rejected,
            )

    def _charge(self, step: Step, has_cost: bool) -> None:
        """Gives the step its cost, once a detailed pass has checked what is known of that."""
        learner = self.instrumented.learner
        work, shapes = (self.work, self.shapes) if has_cost else (None, None)
        is_whole = self._first_call is not None and has_cost and not step.omitted
        if (graphs := self.graphs) and (graphs.kernels or not graphs.is_whole):
            # Fused kernels' costs are too unlike those of layers to check them.
            is_whole &= graphs.is_whole and not learner.knows_layers
            if graphs.is_whole and self._first_call is None and not step.omitted:
                learner.learn_from_kernels(shapes, (step.calls or [])[graphs.first_call :])
        if is_whole and learner.wants_check(self._ops, shapes):
            start_ns, named = now(), learner.no_formula
            learner.check((step.calls or [])[self._first_call :], self._ops, work, shapes)
            if learner.no_formula != named:
                self._notice_waste()
            step.add_overhead(now() - start_ns)
        if shapes and not (learner.stack and work):
            learner.costs.charge_shapes(step, shapes)
        else:
            learner.costs.charge(step, work)

    def _review_model(self) -> None:
        """Catches up with any change to the model's layers, device or settings."""
        instrumented, step = self.instrumented, self.step
        instrumented.learner.refresh(instrumented.probes.plan, is_held=self.plan is not None)
        if step and self.plan and self.plan.survey.on_host:
            self._first_call = len(step.calls or ())
        if self.kind != "decode":  # it has the settings that its prefill had
            self._notice_waste()

    def _notice_waste(self) -> None:
        instrumented = self.instrumented
        if (model := instrumented.model()) is not None:
            notes = [f"no_formula:{brick}" for brick in instrumented.learner.no_formula]
            if why := instrumented.compiled_code.why_unseen:
                notes.append(f"no_bricks:{why}")
            notice_waste(instrumented.counted, model, running=True, notes=notes)

    def _end_sampling(self) -> None:
        if sampling := self._sampling:
            self._sampling = None
            sampling.end()

    def _hold_probes(self, on_host: bool) -> None:
        # Compiled code that runs on another thread would see our shims, and compile again.
        harmless, instrumented = (None, threading.get_ident()), self.instrumented
        may_share = all(each.compiled_on in harmless for each in list(instrumented.everything))
        may_share = may_share and not recompiling_raises()
        probes, quiet_in = instrumented.probes, self.kind * instrumented.learner.knows_layers
        if plan := probes.hold(inputs_on_host=on_host, may_share=may_share, quiet_in=quiet_in):
            self.plan, _probing[self] = plan, threading.get_ident()
            if probes.is_listening and plan.surroundings and self.step:
                self._ops = InlineOps(self.step, plan.surroundings)
            self._outer_probes = active_probes.get()
            active_probes.set((plan.listening if self._ops else plan.quiet).functions)
            self._share(True)

    def _share(self, wanted: bool) -> None:
        """Puts the shims of the plan's functions in place and listens for ops, or stops."""
        if self.plan and wanted != self._shares:
            with patch_lock():
                self._shares = wanted
                for shared in self.plan.functions:
                    (shared.patch.hold if wanted else shared.patch.release)()
                if self._ops:
                    (self._ops.start if wanted else self._ops.stop)()


def _release_other_threads() -> None:
    for each, thread in list(_probing.items()):
        if thread != threading.get_ident():
            each.release_probes()


after_fork(_release_other_threads)
