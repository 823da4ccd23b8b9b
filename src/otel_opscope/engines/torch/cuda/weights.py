"""Finds the layers whose ops compiled code calls: by a weight's address, or by `layer_name`."""

from collections.abc import Iterable
from functools import partial

from otel_opscope.engines.torch.compiled.passes import CompiledCode
from otel_opscope.engines.torch.compiled.weights import Layer
from otel_opscope.engines.torch.cuda.recording import Weights
from otel_opscope.engines.torch.eager.costing import call_cost


def weights_of(models: Iterable[CompiledCode]) -> Weights:
    """Gathers these models' layers. Addresses are read each time, since a model may have moved."""
    products, groups_by_width, custom_ops = {}, {}, {}
    for layers in filter(None, map(CompiledCode.layers, models)):
        found = layers.by_address(products=True)
        products.update({at: (each.role.brick, each.path) for at, each in found.items()})
        groups_by_width.update(layers.groups_by_width)
        custom_ops.update({key: (x.path, partial(_cost, x)) for key, x in layers.by_name.items()})
    return Weights(products, groups_by_width, custom_ops)


def _cost(layer: Layer, arguments: tuple[object, ...]) -> object:
    cost = call_cost(layer.role)
    return cost and layer.module and cost(layer.module(), arguments, None, None)
