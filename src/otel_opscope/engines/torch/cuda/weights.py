"""Finds the layers whose ops compiled code calls: by a weight's address, or by `layer_name`."""

from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

from torch import nn

from otel_opscope.engines.torch.compiled.weights import Layer, Layers, all_roles
from otel_opscope.engines.torch.cuda.recording import Weights
from otel_opscope.engines.torch.eager.costing import call_cost

_surveyed: WeakKeyDictionary[nn.Module, Layers] = WeakKeyDictionary()


def weights_of(models: Iterable[nn.Module | None]) -> Weights:
    """Addresses are read each time, since a model may have been moved."""
    products, groups_by_width, custom_ops = {}, {}, {}
    for model in models:
        if model is None:
            continue
        if (layers := _surveyed.get(model)) is None or layers.is_stale:
            layers = _surveyed[model] = Layers(all_roles(model))
        found = layers.by_address(products=True)
        products.update({at: (each.role.brick, each.path) for at, each in found.items()})
        groups_by_width.update(layers.groups_by_width)
        custom_ops.update({key: (x.path, partial(_cost, x)) for key, x in layers.by_name.items()})
    return Weights(products, groups_by_width, custom_ops)


def _cost(layer: Layer, arguments: tuple[object, ...]) -> object:
    cost = call_cost(layer.role)
    return cost and layer.module and cost(layer.module(), arguments, None, None)
