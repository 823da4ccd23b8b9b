"""Finds the layer that a kernel works for, in code where no module is called."""

from collections.abc import Iterator
from itertools import chain, takewhile
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from otel_opscope.data.vocabulary import as_label, identify_brick
from otel_opscope.engines.torch.eager.layers import EXPERTS, LINEAR, Role
from otel_opscope.engines.torch.eager.operands import product_widths
from otel_opscope.engines.torch.eager.roles import Roles

_PRODUCTS = (LINEAR.op, EXPERTS.op, "aten::convolution")
# Freezing joins the products that share an input.
_JOINED = {
    ("QkvProjection",) * 2: "QkvProjection",
    ("QkvProjection",) * 3: "QkvProjection",
    ("GateProjection", "UpProjection"): "GateUpProjection",
    ("UpProjection", "GateProjection"): "GateUpProjection",
}


class Layer(NamedTuple):
    """What a kernel is named for: a brick, and the layer behind it if that is known."""

    role: Role
    path: str | None
    module: "ref[nn.Module] | None" = None
    widths: tuple[int, int] | None = None


class Layers:
    """Finds a model's layers by their weights' addresses or names. It holds them only weakly."""

    def __init__(self, roles: Roles) -> None:
        self.groups_by_width = roles.groups_by_width
        self.linear: list[Layer] = []
        self.by_name: dict[tuple[str, str], Layer] = {}
        """By the `layer_name` that a custom op is given, and that op's brick."""
        self._holders: list[tuple[ref[nn.Module], bool, int, Layer]] = []
        """Modules, whether their weights are products', and the least dimensions that those have.

        A weak reference to a weight would make `swap_tensors`, and so loading or moving it, fail.
        """
        self.tapes: dict[object, Any] = {}
        """What `Kernels` has worked out from these layers."""
        self._gone = list[object]()
        for module, (path, role) in roles.found.items():
            bare = Layer(Role("Linear"), as_label(path, "module") or None)
            held = ref(module, self._gone.append)
            if not (role and role.op in _PRODUCTS) and any(x.dim() > 1 for x in _own(module)):
                self._holders.insert(0, (held, True, 2, bare))  # a layer that shares one wins
            if role is None:
                continue
            widths = product_widths(module) if role.op == LINEAR.op else None
            layer = Layer(role, bare.path, held, widths)
            self.linear += [layer] * bool(widths)
            for each in role.custom_ops:
                self.by_name[module.layer_name, each.brick] = layer._replace(role=each)
            is_small = identify_brick(role.brick, role.category)[1] == "Norm"
            if is_small or role.op in _PRODUCTS or role.brick in ("RopeEmbedding", "Embedding"):
                self._holders.append((held, role.op in _PRODUCTS, 0, layer))

    @property
    def is_stale(self) -> bool:
        """Whether a layer has been replaced."""
        return bool(self._gone)

    def by_address(self, *, products: bool) -> dict[int, Layer]:
        """Maps the weights' present addresses to their layers: those of products, or the others.

        The two are kept apart, since a head may share an embedding's weight.
        """
        return {
            weight.data_ptr(): layer
            for held, kind, least_dimensions, layer in self._holders
            if kind is products and (module := held()) is not None
            for weight in _own(module)
            if weight.dim() >= least_dimensions
        }


def take_by_widths(unused: list[Layer], k: int, n: int, *, has_attended: bool) -> Layer | None:
    """Names a product whose weight was repacked or cast, after the first layers of its widths that
    have yet to run. Layers that look alike may run in another order, so the answer has no path.

    Some never run, as cross-attention's key and value do not once they are cached. `has_attended`
    keeps the order true: an output projection comes after attention, and never before it.
    """
    if has_attended:
        alike = (each for each in unused if each.widths == (k, n))
        inputs = [*takewhile(lambda each: each.role.brick == "QkvProjection", alike)]
        if len(inputs) > 1:  # one alone may be a gate on the result
            unused[:] = [each for each in unused if each not in inputs]
    for at, first in enumerate(unused):
        if not (first.widths and first.widths[0] == k):
            continue
        for count in (1, 2, 3):
            group = unused[at : at + count]
            bricks = tuple(each.role.brick for each in group)
            brick = _JOINED.get(bricks) if count > 1 else bricks[0]
            if brick and n == sum(x.widths[1] for x in group if x.widths and x.widths[0] == k):
                del unused[at : at + count]
                is_doubtful = brick == "OutputProjection" and not has_attended
                return Layer(Role("Linear" if is_doubtful else brick), None)
    return None


def address_of(value: Any) -> int:
    """Where a tensor's data is; 0 for a wrapper, such as a distributed tensor, which has none."""
    if getattr(type(value), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
        return 0
    with torch._C.DisableTorchFunctionSubclass():
        return int(value.data_ptr()) if value.layout == torch.strided else 0


def _own(module: nn.Module) -> Iterator[Tensor]:
    return filter(address_of, chain(module.parameters(False), module.buffers(False)))
