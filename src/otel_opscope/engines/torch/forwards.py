"""Counts a call of the model outside `generate`, as the kind of step that its arguments show.

One new token on a cache is a `decode`. Any other call of a model that generates is a `prefill`,
unless it has labels or no cache. All the rest are `forward` steps.
"""

import inspect
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, nn, stack

from otel_opscope.data.rows import ENCODER
from otel_opscope.engines.interface import add_upkeep, fault, host_now, now, open_request, open_step
from otel_opscope.engines.torch.compilation import is_compiled
from otel_opscope.engines.torch.cuda.readback import Readback, read_back
from otel_opscope.engines.torch.passes import InstrumentedModel, Pass, can_generate
from otel_opscope.engines.torch.step_costs.seen_shapes import shapes_of
from otel_opscope.engines.torch.tensors import has_values, named_arguments, tensors_in
from otel_opscope.ops.step_cost import Work, causal_work

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# A prefill's logits may be only scored. They gave a token if a decode goes on from its cache.
_prefills: WeakKeyDictionary[Any, Pass] = WeakKeyDictionary()


class CallObserver(Protocol):
    """Hears of the start and end of one call of the model."""

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None: ...
    def leave(self, result: object) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Shape(NamedTuple):
    """The kind and size of the step that a call makes."""

    kind: str
    sequences: int | None = None
    context_tokens: int | None = None
    on_host: bool = True


def cache_in(given: Mapping[str, Any]) -> Any:
    for name in _CACHE_NAMES:
        if hasattr(cache := given.get(name), "get_seq_length"):
            return cache
    return None


def cached_length(cache: Any) -> int | None:
    """How many positions a transformers cache holds.

    None if asking would wait for a device, or if the cache keeps no positions.
    """
    try:
        length = 0 if cache is None else cache.get_seq_length()
    except ValueError:  # it holds only recurrent states
        return None
    return None if isinstance(length, Tensor) and not length.is_cpu else int(length)


def logit_rows(rows: int, width: int, kept: object) -> int:
    """How many rows of logits a call computes.

    `kept` is its `logits_to_keep`: some last columns, their indices, or 0 for all.
    """
    columns = kept.numel() if isinstance(kept, Tensor) else kept if type(kept) is int else 0
    return rows * min(width, columns or width)


class _Text(NamedTuple):
    """The tokens that a call was given."""

    rows: int
    width: int
    past: int
    mask: object
    logits_to_keep: object


class Signature:
    """What is fixed about a module's calls."""

    def __init__(self, module: nn.Module) -> None:
        try:
            self.names = tuple(inspect.signature(module.forward).parameters)
        except (TypeError, ValueError):
            self.names = ()
        parts = list(module.modules())
        generators = [part for part in parts if can_generate(part)]
        config = generators[0].config if generators else None
        self.generates = bool(generators)
        self.is_pretrained = hasattr(module, "can_generate")
        """Whether it is a model of transformers', or passes for one, as PEFT's wrapper does."""
        self.may_take_text = self.generates or not {"input_ids", "inputs_embeds"}.isdisjoint(
            self.names
        )
        self.has_encoder = bool(getattr(config, "is_encoder_decoder", False))
        self.uses_cache = bool(config and getattr(config.get_text_config(), "use_cache", False))
        self.batch_first = all(vars(part).get("batch_first") is not False for part in parts)


class Forward(Pass):
    """A pass that reads its step's kind, size and tokens from the call's arguments."""

    _new_cache = False
    _text: _Text | None = None
    _tokens: tuple[int, int] | None = None
    _unmasked_late: Readback | None = None
    """The prompt's tokens and the context's, from a mask on a GPU."""
    _positions = 0
    """Those that the prompt and its padding then fill."""
    _kind = "forward"
    """Of a call that is neither a prefill nor a decode."""

    def __init__(self, instrumented: InstrumentedModel, signature: Signature) -> None:
        super().__init__(instrumented)
        self._signature = signature

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None:
        try:
            shape, self._tokens = self._read(args, kwargs)
        except Exception as error:
            shape = Shape(self._kind)
            fault(error)
        self.counts_prompt = bool(self._tokens or self._unmasked_late)
        if not (shape.on_host and self.begin_plain(*shape[:3])):
            self.begin(*shape, in_dynamo or is_compiled(module))
        learner = self.instrumented.learner
        if self._text:
            self.work, self._text = self._work(self._text, shape.context_tokens), None
        may_need_shapes = shape.kind == self._kind and (self.plan or self.work is None)
        if may_need_shapes and learner.costs.by_shapes is not None:
            self.shapes = shapes_of(args, kwargs)
            if self.shapes and self._kind != "forward":  # the whole may be given the same ones
                self.shapes += (self._kind,)

    def leave(self, result: object) -> None:
        since_ns = host_now()
        try:
            if not self.is_plain:
                self.end_bricks()
            if self._tokens:
                self.add_tokens(*self._tokens)
            if self._unmasked_late:
                self._count_late(self._unmasked_late, self)
            if self._new_cache:
                self._await_decode(result, self)
        finally:
            self.end()
        add_upkeep(since_ns)

    def _work(self, text: _Text, context: int | None) -> Work | None:
        """The counts that a stack's cost is linear in; None if the model is no stack.

        A mask that is on a device is not read, and its padding counts as if it were tokens.
        """
        if (stack := self.instrumented.learner.stack) is None:
            return None
        if stack.has_lm_head and not self._signature.is_pretrained:  # it may not call the head
            return None
        rows, width, past, mask, kept = text
        positions, length = rows * width, past + width
        logits = logit_rows(rows, width, kept) if stack.has_lm_head else rows
        keys = rows * length if context is None else context
        if not (stack.is_causal or stack.window):
            return Work(positions, width * keys, keys, 0, 0, logits)
        if keys == rows * length or not isinstance(mask, Tensor):
            one = causal_work([(length, width)], stack.window, width, 0)
            work = Work._make(rows * each for each in one)._replace(logit_rows=logits)
        else:
            lengths = mask[:, :length].count_nonzero(1).tolist()
            work = causal_work(((each, width) for each in lengths), stack.window, positions, logits)
        return work if stack.is_causal else work._replace(pairs=width * keys)

    def _count_late(self, counts: Readback, credited: Pass) -> None:
        """Credits a prompt's tokens to a pass once the GPU has sent their number."""

        def count(values: list[int]) -> None:
            credited.add_prompt(values[0], values[1] if credited is self else None)
            if self._positions and self.owns_step and self.step:
                self.step.add_padding(max(0, self._positions - values[0]))

        self._unmasked_late = None
        if (values := counts.values()) is not None:  # it was asked for before the forward
            count(values)
        elif credited.step:
            counts.after(credited.step, count)

    def _await_decode(self, result: object, credited: Pass) -> None:
        """Remembers the cache that a prefill returned, so that a decode from it credits a token."""
        if self._new_cache and isinstance(result, (dict, tuple)):
            for part in result.values() if isinstance(result, dict) else result:
                if hasattr(part, "get_seq_length"):
                    _prefills[part] = credited

    def fail(self, error: BaseException) -> None:
        self.end(error)

    def _read(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Shape, tuple[int, int] | None]:
        """Gives the call's step, and its input and output tokens if they are known now."""
        signature = self._signature
        given = named_arguments(signature.names, args, kwargs)
        if len(args) == 1 and isinstance(args[0], Mapping):  # as sentence-transformers passes them
            given = {**given, **args[0]}
        if "read_index" in given or type(given.get("cache")).__name__ == "HookedDummyCache":
            # Continuous batching packs and pads its rows, and warms up on made-up ones.
            self.is_charged_elsewhere = True
            return Shape("forward", on_host=given["input_ids"].is_cpu), None
        cache = cache_in(given) if signature.generates else None
        past = cached_length(cache)
        is_encoded = signature.has_encoder and (
            past != 0 or given.get("encoder_outputs") is not None
        )
        prefix = "decoder_" if is_encoded else ""
        text = given.get(f"{prefix}input_ids")
        text = given.get(f"{prefix}inputs_embeds") if text is None else text
        if not isinstance(text, Tensor) or text.is_nested or text.dim() < 2:
            return self._batch_in(args, kwargs), None

        mask = given.get(f"{prefix}attention_mask")
        # Several choices for each question are several sequences.
        shape_of_text = text.shape[:-1] if text.is_floating_point() else text.shape
        rows, width = prod(shape_of_text[:-1]), shape_of_text[-1]
        if isinstance(mask, Tensor) and mask.dim() > 2 and mask.shape == shape_of_text:
            mask = mask.flatten(0, -2)
        # Another mask, or positions that start again, may pack several sequences in a row.
        is_packed = mask is None and past == 0 and given.get("position_ids") is not None
        if past is not None and not is_packed and (mask is None or getattr(mask, "ndim", 0) == 2):
            self._text = _Text(rows, width, past, mask, given.get("logits_to_keep"))
        if cache is not None and past != 0 and width == 1:
            if prefill := _prefills.pop(cache, None):
                prefill.add_tokens(0, rows)
            known = past is not None and (mask is None or getattr(mask, "is_cpu", False))
            context = _unmasked(mask, rows, 0, (past or 0) + 1) if known else None
            return Shape("decode", rows, context, text.is_cpu), (0, rows)

        uses_cache = given.get("use_cache")
        uses_cache = signature.uses_cache if uses_cache is None else uses_cache
        self._new_cache = signature.generates and given.get("labels") is None
        self._new_cache &= bool(uses_cache or cache is not None)
        start = past or 0
        kind = "prefill" if self._new_cache else "forward"
        if isinstance(mask, Tensor) and not mask.is_cpu and mask.dim() == 2 and has_values(mask):
            seen = mask[:, : start + width]
            new = seen[:, :0] if is_encoded else seen[:, start:]
            self._unmasked_late = read_back(stack([new.count_nonzero(), seen.count_nonzero()]))
            if self._unmasked_late:
                self._positions = 0 if is_encoded else rows * width
                return Shape(kind, rows, None, text.is_cpu), None
        read = _unmasked(mask, rows, start, start + width)
        context = _unmasked(mask, rows, 0, start + width) if start else read
        shape = Shape(kind, rows, context, text.is_cpu)
        self.padding_tokens = None if read is None or is_encoded else max(0, rows * width - read)
        return shape, None if read is None else (0 if is_encoded else read, 0)

    def _batch_in(self, args: Any, kwargs: Any) -> Shape:
        """Gives the step of a call with no tokens, whose first tensor has the batch size."""
        if (first := next(tensors_in((args, kwargs)), None)) is None:
            return Shape(self._kind)
        given = next(iter((*args, *kwargs.values())))
        # A detector takes a list of images, and the first one's first size is its channels.
        is_one_of_many = type(given) in (list, tuple) and first.dim() == 3
        batched = self._signature.batch_first and first.dim() > 1 and not is_one_of_many
        return Shape(self._kind, first.size(0) if batched else None, None, first.is_cpu)


class Stage(Forward):
    """A call of a part that is a step by itself, such as Whisper's encoder. It has no tokens."""

    def __init__(self, instrumented: InstrumentedModel, signature: Signature, kind: str) -> None:
        super().__init__(instrumented, signature)
        self._kind = kind

    def _read(self, args: Any, kwargs: Any) -> tuple[Shape, None]:
        return self._batch_in(args, kwargs), None


class EncoderPhase:
    """Times an encoder as a phase of a step that also runs the decoder, unless on a device."""

    _start_ns = 0

    def __init__(self, observer: CallObserver | None) -> None:
        self._observer = observer

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None:
        if self._observer:
            self._observer.enter(module, args, kwargs, in_dynamo)
        if (first := next(tensors_in((args, kwargs)), None)) is not None and first.is_cpu:
            self._start_ns = now()

    def leave(self, result: object) -> None:
        if self._start_ns and (request := open_request()) and (step := open_step()):
            request.add_phase(ENCODER, self._start_ns, now(), (step.model, step.kind))
        if self._observer:
            self._observer.leave(result)

    def fail(self, error: BaseException) -> None:
        if self._observer:
            self._observer.fail(error)


class InnerForward(Forward):
    """Credits an outer step with the tokens of a generating part that its `forward` calls."""

    def __init__(self, outer: Pass, signature: Signature) -> None:
        super().__init__(outer.instrumented, signature)
        self._credited, self._tokens = outer, None

    def enter(self, module: nn.Module, args: Any, kwargs: Any, in_dynamo: bool) -> None:
        self._tokens = self._read(args, kwargs)[1]

    def leave(self, result: object) -> None:
        if self._tokens:
            read, written = self._tokens
            self._credited.add_tokens(0 if self._credited.counts_prompt else read, written)
        if self._unmasked_late and not self._credited.counts_prompt:
            self._count_late(self._unmasked_late, self._credited)
        self._await_decode(result, self._credited)

    def fail(self, error: BaseException) -> None:
        pass


def _unmasked(mask: object, rows: int, start: int, end: int) -> int | None:
    """Counts the tokens in these columns that are not padding. A mask for each pair marks none."""
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return rows * (end - start)
    if not has_values(mask):
        return None
    is_whole = not start and end >= mask.shape[1]  # a slice takes as long as the count
    return int((mask if is_whole else mask[:, start:end]).count_nonzero())
