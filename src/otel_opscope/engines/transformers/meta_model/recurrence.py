"""Costs layers that keep a fixed-size state in place of keys: state spaces and linear attention."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from otel_opscope.data.workload import WorkloadOp
from otel_opscope.engines.torch.tensors import tensors_in

BRICK = "Recurrence"
_MIXER = re.compile(
    r"(Mixer|MambaLayer|DeltaNet|DeltaAttention|LightningAttention|ShortConv|RecurrentBlock"
    r"|LSTMLayer|RwkvSelfAttention)$"
)
_RECURRENT = re.compile(r"(recurrent|ssm|rnn)_states?|linear_cache|state")
_TAPS = re.compile(r"conv(1d)?_(states?|cache)")
# For each element of the state: its decay, a multiply-add to write, and one to read.
# A delta rule also reads it before writing.
_FLOPS, _DELTA_FLOPS = 5, 7


def is_mixer(module: nn.Module) -> bool:
    projects = any(isinstance(child, nn.Linear) for child in module.children())
    is_declared = projects and getattr(module, "layer_type", None) == "linear_attention"
    return is_declared or _MIXER.search(type(module).__name__) is not None


def run_first_token(forward: Any, hidden: Tensor, args: Any, kwargs: Any) -> Any:
    """Runs a mixer on one token, since each costs the same. The result has the shape for all."""
    batch, tokens, _ = hidden.shape

    def first(value: Any) -> Any:
        has_tokens = isinstance(value, Tensor) and value.shape[:2] == (batch, tokens)
        return value[:, :1] if has_tokens else value

    result = forward(*map(first, args), **{name: first(each) for name, each in kwargs.items()})
    out, *rest = result if isinstance(result, tuple) else (result,)
    out = out.new_empty(batch, tokens, out.shape[-1])
    return (out, *rest) if isinstance(result, tuple) else out


class States:
    """What a model keeps from one token to the next, other than keys and values."""

    def __init__(self, model: Any, kept: dict[str, Any], width: int, state_width: int) -> None:
        """`kept` is what the model asks to be given again. Some hold states in their layers."""
        layers = [layer for each in kept.values() for layer in getattr(each, "layers", ())]
        objects = (*kept.values(), *layers, *model.modules())
        holders = [kept, *(vars(each) for each in objects if hasattr(each, "__dict__"))]
        self._states = [(size, size * state_width) for size in _sizes(holders, _RECURRENT)]
        self._taps_bytes = width * sum(_sizes(holders, _TAPS))
        self._mixers = list(filter(is_mixer, model.modules()))

    @property
    def stored_bytes(self) -> int | None:
        found = self._taps_bytes + sum(stored for _, stored in self._states)
        return None if self._mixers and not found else found

    def ops(self, tokens: int, *, has_past: bool) -> list[WorkloadOp]:
        """Costs the states of a pass. Each stays on the chip, so it is written once and read at
        most once.
        """
        if self.stored_bytes is None:
            return [WorkloadOp(BRICK, is_partial=True)]
        is_delta = any(map(_is_delta_rule, self._mixers))
        flops, passes = tokens * (_DELTA_FLOPS if is_delta else _FLOPS), 1 + has_past
        found = [WorkloadOp(BRICK, flops * size, passes * stored) for size, stored in self._states]
        return found + [WorkloadOp("KvCache", 0, passes * self._taps_bytes)] * bool(
            self._taps_bytes
        )


def _is_delta_rule(mixer: nn.Module) -> bool:
    """Tells a delta rule from a state space, which has a skip connection `D` beside its decay."""
    names = {name.rpartition(".")[2] for name, _ in mixer.named_parameters()}
    return "A_log" in names and "D" not in names


def _sizes(holders: Iterable[dict[str, Any]], names: re.Pattern[str]) -> Iterator[int]:
    held = (value for each in holders for name, value in each.items() if names.fullmatch(name))
    return (each.numel() for each in dict.fromkeys(tensors_in(list(held), 4)) if each.numel())
