"""Finds what a sum of costs leaves out, so that a part never passes for the whole."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple
from weakref import ref

from torch import Tensor, nn

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import Call
from otel_opscope.engines.torch.compilation import is_scripted
from otel_opscope.engines.torch.eager.bytecode import code_of
from otel_opscope.engines.torch.eager.costing import call_cost
from otel_opscope.engines.torch.eager.inline_ops import InlineOps
from otel_opscope.engines.torch.eager.layers import is_linear, runs_package
from otel_opscope.engines.torch.eager.roles import Found
from otel_opscope.engines.torch.tensors import stored_bytes

_ATTENTION = "FusedAttention"
# Matrices of these names are added or scaled by, or are inputs. No product is missing for them.
_NOT_MULTIPLIED = re.compile(r"pos|emb|token|table|bias|query|latent|shift|gamma|scale|^A_log$|^D$")


class _Holder(NamedTuple):
    """A module with weights."""

    module: "ref[nn.Module]"
    brick: str
    path: str
    has_formula: bool
    reached_by: str | None
    """The path of the brick whose call may use its weights without calling it."""


class Gaps:
    """Finds the bricks of one model that lack a cost.

    Each answer has, for every such brick, the bytes of weights at stake, or infinity if unknown.
    """

    def __init__(self, roles: Found) -> None:
        self._holders: list[_Holder] = []
        at = {path: module for module, (path, _) in roles.items()}
        for module, (path, role) in roles.items():
            has_formula = bool(role and call_cost(role))
            if not (has_formula or _hides_weights(module) or any(True for _ in _matrices(module))):
                continue
            # A module with no role runs inside the nearest brick, and a block may borrow a weight.
            above = path.rpartition(".")[0]
            borrows = is_linear(module) and code_of(at.get(above, module)).mentions("weight")
            while above and not (above in at and roles[at[above]][1]):
                above = above.rpartition(".")[0]
            self._holders.append(
                _Holder(
                    ref(module),
                    role.brick if role else type(module).__name__,
                    as_label(path, "module"),
                    has_formula,
                    as_label(above, "module") if borrows or role is None else None,
                )
            )

    def of_layers(self) -> dict[str, float]:
        """Finds the layers that have weights and no formula, before any op has been seen."""
        return _weighed((each for each in self._holders if not each.has_formula), None)

    def of_pass(self, calls: Sequence[Call], ops: InlineOps | None) -> dict[str, float]:
        """Finds what ran in a detailed pass and has no cost."""
        called = {call.timer.origin.module or "" for call in calls}
        bricks = [call for call in calls if call.timer.site.name != "Unattributed"]
        uncosted = [call for call in bricks if call.bytes is None]
        lacking = {call.timer.origin.module or "" for call in uncosted}

        def may_lack_cost(holder: _Holder) -> bool:
            if holder.path in called:
                return holder.path in lacking or not holder.has_formula
            return holder.reached_by in called

        gaps = _weighed(filter(may_lack_cost, self._holders), ops)
        # There are no weights to judge these by.
        gaps.update(dict.fromkeys(ops.uncosted if ops else (), inf))
        attended_ns = [x.start_ns for x in bricks if x.bytes and x.timer.site.name == _ATTENTION]
        for call in (each for each in uncosted if each.timer.site.name == _ATTENTION):
            if not any(call.start_ns <= each <= call.end_ns for each in attended_ns):
                gaps[_ATTENTION] = inf
        return gaps


def is_matrix(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.dim() > 1


def _weighed(holders: Iterator[_Holder], ops: InlineOps | None) -> dict[str, float]:
    gaps = defaultdict[str, float](float)
    for holder in holders:
        if (module := holder.module()) is None:
            continue
        if _hides_weights(module):
            gaps[holder.brick] = inf
        for matrix in _matrices(module):
            if not (ops and ops.has_read(matrix)):
                gaps[holder.brick] += stored_bytes(matrix)
    return gaps


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    """Finds the matrices that a module may multiply by. A quantised one is often a buffer."""
    buffers = {name: each for name, each in module._buffers.items() if "weight" in name}
    for name, each in {**module._parameters, **buffers}.items():
        if each is None or not is_matrix(each) or _NOT_MULTIPLIED.search(name):
            continue
        if sum(size > 1 for size in each.shape) > 1:
            yield each


def _hides_weights(module: nn.Module) -> bool:
    """Whether it has weights that cannot be sized or costed: those of torch's own int8 layers,
    which only a copy would show, and those inside TorchScript or an AOTInductor package."""
    if is_scripted(module):
        return any(map(is_matrix, module.parameters()))
    return runs_package(module) or not {"_packed_params", "_all_weight_values"}.isdisjoint(
        {*vars(module), *module._modules}
    )
