"""Makes one request of a model's own `generate`, such as BLIP-2 and Whisper have.

It may run transformers' `generate` many times, and return only some of what that wrote. A counter
cannot go down, so tokens that may be discarded are held back, and counted from what it returns.
Except for Whisper, the first inner `generate` is counted as it runs.

It is no request if it returns an iterator, is a coroutine, or is called by `forward`.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, int32, int64, nn

from otel_opscope.engines.interface import Model, now
from otel_opscope.engines.torch import models
from otel_opscope.engines.torch.doors import IMAGE_INPUTS, SOUND_INPUTS, names_in, own_generate
from otel_opscope.engines.torch.passes import can_generate
from otel_opscope.engines.torch.whole_calls import WholeCall, as_request, counted_as, wrap_method

OPERATIONS = {
    **dict.fromkeys(SOUND_INPUTS, "automatic_speech_recognition"),
    **dict.fromkeys(IMAGE_INPUTS, "image_to_text"),
    "past_values": "time_series_forecasting",
}
"""By the main input of a model of transformers'. Text gives `text_completion`."""
running_generate: ContextVar["OwnGenerate | None"] = ContextVar("opscope_generate", default=None)


class Ending(NamedTuple):
    """How a generation's sequences end."""

    end_tokens: frozenset[int]
    padding: int | None

    def length_of(self, row: list[int]) -> int:
        """Counts a row's tokens up to and with its first end token, or else up to its padding."""
        ended = next((at + 1 for at, token in enumerate(row) if token in self.end_tokens), None)
        return ended or self.unpadded(row)

    def unpadded(self, row: list[int]) -> int:
        return next((at for at in range(len(row), 0, -1) if row[at - 1] != self.padding), 0)


class OwnGenerate(WholeCall):
    """One call of a model's own `generate`."""

    rest = None
    holds_output = False
    """Whether the next generation is to leave its output for us to count."""
    _counted = _held = 0
    _prompts: list[list[int]] | None = None

    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        outer = running_generate.get()  # a task may have copied one that has ended
        if not (outer and outer.request) and (model := counted_as(owner)):
            self.model: Model = model
            self.serve(model, _operation(owner))
            if self.request and self.ends_request:  # it may return while its thread still writes
                self.request.is_shared = False
            # Whisper retries, cuts off unfinished segments, and returns no end token.
            self.holds_output = hasattr(type(owner), "generate_with_fallback")
            running_generate.set(self)

    def add_generation(
        self, prompts: list[list[int]], written: int, ending: Ending, was_held: bool
    ) -> None:
        """Hears what each inner `generate` returned. A second one may replace the first's."""
        if was_held:
            self._held += written
        else:
            self._counted += written
        if self._prompts is None:
            self._prompts, self._ending = prompts, ending
        self.holds_output = True

    def close(self, result: object, error: BaseException | None) -> BaseException | None:
        running_generate.set(None)
        if isinstance(result, Iterator) and self.request and self.ends_request:
            self.request.close(now())  # not counted: what fills the stream is the request
        held, self._held = self._held, 0
        if held and error is None:
            rows = token_rows(result)
            if rows is not None:
                held = min(held, max(0, sum(map(self._length_of, rows)) - self._counted))
            self.model.add_output(held, len(rows or ()))
        return error

    def _length_of(self, row: list[int]) -> int:
        for prompt in self._prompts or ():
            if prompt and row[: len(prompt)] == prompt:
                return self._ending.length_of(row[len(prompt) :])
        if self._ending.padding in self._ending.end_tokens:  # which is which can't be told
            return self._ending.unpadded(row)
        return self._ending.length_of(row)


def token_rows(result: Any) -> list[list[int]] | None:
    """The tokens that `generate` returned; None if it returned something else, such as sound."""
    tokens: Any = result.get("sequences") if isinstance(result, dict) else result
    is_text = isinstance(tokens, Tensor) and tokens.dim() == 2 and tokens.dtype in (int32, int64)
    return tokens.tolist() if is_text else None


def follow_all(model: nn.Module) -> None:
    for kind in set(map(type, model.modules())):
        follow(kind)


def follow(kind: type[nn.Module]) -> None:
    if own_generate(kind) and not _may_be_scripted(kind):
        wrap_method(models.host_for("own generate"), kind, "generate", as_request(OwnGenerate))


def _may_be_scripted(kind: type[nn.Module]) -> bool:
    """Whether TorchScript could compile the class's `generate`, in which case it must not be
    wrapped.

    TorchScript compiles all that `forward` or an export calls, and cannot read a wrapper.
    """
    names = {name: value for each in kind.__mro__[::-1] for name, value in vars(each).items()}
    methods = {name: value for name, value in names.items() if type(value) is FunctionType}
    reached = ["forward", *(x for x in methods if hasattr(methods[x], "_torchscript_modifier"))]
    for name in reached:  # grows as it is read
        reached += {x for x in names_in(methods.get(name)) if x in methods and x not in reached}
    return "generate" in reached


def _operation(model: nn.Module) -> str:
    """Names the request by the model's input and output. A wrapper takes its inner model's."""
    known = model if hasattr(type(model), "main_input_name") else None
    if (known := known or next(filter(can_generate, model.modules()), None)) is None:
        return "generate"
    given = OPERATIONS.get(known.main_input_name)
    if getattr(known, "output_modalities", None) in ("audio", ("audio",)):
        return "audio_to_audio" if given else "text_to_audio"
    return given or "text_completion"
