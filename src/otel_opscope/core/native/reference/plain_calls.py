"""What lets the C recorder count a model's commonest calls with no Python at all.

It is only a shortcut. Here every call goes the general way, and the sums are the same.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import ref

current_loop: ContextVar[Any] = ContextVar("opscope_loop", default=None)


class StepLoop:
    """The state of a loop, such as `generate`, whose steps outlast the model's call."""

    instrumented: Any
    plain_steps: Any
    """The counter with which that model's next call may begin `plain_step`, or None."""
    plain_step: Any
    decode_steps: Any
    """What `plain_steps` becomes once `is_decoding`."""
    criteria: object
    """What the loop asks, once it has chosen tokens, which sequences are done."""
    width = written = prompts = unread_prompt = 0
    """In tokens: its sequences' width, each one's output, their prompts, and those yet to count."""
    padding: int | None = 0
    mark_ns = 0
    """When its last step ended."""
    costs: Any = None
    """What charges its plain steps, if each is one pass over the tokens that are not yet cached."""
    is_one_row = is_decoding = keeps_all_logits = False
    holds_output = False
    """Whether its output is counted later, once the model has chosen what of it to return."""

    @classmethod
    def take_answers(cls, criteria: type) -> None:
        """Lets C end a plain step when the loop calls its `criteria`, while `is_one_row`.

        That call skips this class's `__call__`, and runs its base class's.
        """


class PlainCaller:
    """The base of a callable that a module's `__call__` hands its calls to.

    In C, these calls run `inner`, or else the module's own method, and skip the subclass:
    one in a plain step of the `current_loop`; and, given `plain_steps`, one whose first argument is
    a tensor on the host, if it can be a plain step. None does while there is a `probe`.
    """

    __slots__ = ("costs", "inner", "instrumented", "module", "plain_steps", "probe")
    module: ref[Any]
    instrumented: Any
    inner: Callable[..., Any] | None
    probe: Callable[..., Any] | None
    plain_steps: Any
    costs: Any
    """What charges those steps, by their arguments' shapes."""

    @classmethod
    def take_calls(cls, method: str, tensor: type, vetoes: tuple[Callable[[], Any], ...]) -> None:
        """Turns the shortcut on. Any of `vetoes` can send a tensor's call the general way."""


class KnownBatches:
    """The batches of one model that C can count by itself, since one input tells all about them."""

    input_name: str
    masked_name: str | None = None
    """Set if that input is a mask of whole numbers, in which 0 is padding and the rest tokens. It
    names the input that is masked, whose shape must begin with the mask's."""
    by_shape: dict[tuple[int, ...], tuple[Any, ...]]
    """For a shape of that input: the counter, rows and output tokens; one such batch's tokens,
    FLOPs and bytes; and the FLOPs and bytes of one more token, or NaN if those are not known."""
    costs: Any
    """The `StepCosts` whose peaks give the steps their floors."""
    until_chore_ns = 0
    """C takes each run's time off this. While it is below 0, C calls the subclass's `do_chore`."""


def count_known_runs(
    original: Callable[..., Any],
    general: Callable[..., Any],
    by_owner: dict[int, Any],
    feed_at: int,
    feed_of: Callable[[Any], Any] | None,
) -> Callable[..., Any]:
    """Makes a method to replace `original`. In C, a known batch skips `general` for a plain step.

    `by_owner` has a `KnownBatches` under the id of the method's `self`. The inputs are a dictionary
    of arrays: the argument at `feed_at`, or what `feed_of` gives for that argument.
    """
    return general
