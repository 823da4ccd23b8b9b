"""Notices settings that make a model do needless work, such as gradients or an unmerged adapter.

Such work raises the floor too, so no roofline shows it.
"""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn

from otel_opscope.engines.interface import Model, guarded
from otel_opscope.engines.torch.eager.layers import is_linear
from otel_opscope.engines.torch.eager.operands import is_sharded, linear_widths
from otel_opscope.engines.torch.tensors import weight_bytes


class _Samples(NamedTuple):
    """The modules whose settings stand for the model's. They are found once, not on each step."""

    heaviest: "ref[nn.Module] | None"
    product: "ref[nn.Module] | None"
    adapted: "ref[nn.Module] | None"
    trained: "ref[nn.Module] | None"
    configured: "ref[nn.Module] | None"


_samples: WeakKeyDictionary[nn.Module, _Samples] = WeakKeyDictionary()


generation_config: ContextVar[object] = ContextVar("opscope_generation_config", default=None)


def notice_waste(
    counted: Model, model: nn.Module, *, running: bool, notes: Iterable[str] = ()
) -> None:
    """Tells the report of the model's wasteful settings, and passes on the caller's `notes`.

    It is called when the model is instrumented, and with `running` before each step that is due.
    """
    with guarded:
        if not running or model not in _samples:
            _samples[model] = _find_samples(model)
        heaviest, product, adapted, trained, configured = (
            each and each() for each in _samples[model]
        )
        standing = {
            "unmerged_adapter": _is_unmerged(adapted),
            "fp32_on_gpu": _is_fp32_on_gpu(heaviest),
            "quantised": _is_quantised(product),
            "eager_attention": _is_eager(configured),
            **dict.fromkeys(notes, True),
        }
        config = generation_config.get() if running else None
        seen = {
            "gradients": running and torch.is_grad_enabled() and _learns(trained),
            "no_cache": getattr(config, "use_cache", None) is False,
            "beam_search": (getattr(config, "num_beams", None) or 1) > 1,
        }
        counted.note_waste(filter(standing.get, standing), filter(seen.get, seen))


def _find_samples(model: nn.Module) -> _Samples:
    modules = list(model.modules())
    linear = list(filter(is_linear, modules))
    found = (
        max(modules, key=lambda module: sum(map(_size, _weights(module)))),
        linear[(len(linear) - 1) // 2] if linear else None,  # a head is often left as it was
        next((each for each in modules if "lora_A" in each._modules), None),
        next(filter(_learns, modules), None),
        next((each for each in modules if hasattr(type(each), "_supports_sdpa")), None),
    )
    return _Samples._make(None if each is None else ref(each) for each in found)


def _weights(module: nn.Module | None) -> Iterator[torch.Tensor]:
    parameters = () if module is None else list(module._parameters.values())
    return (each for each in parameters if each is not None)


def _size(weight: torch.Tensor) -> int:
    return 0 if nn.parameter.is_lazy(weight) else int(weight.numel())


def _learns(module: nn.Module | None) -> bool:
    return any(weight.requires_grad for weight in _weights(module))


def _is_unmerged(layer: nn.Module | None) -> bool:
    """Whether one of PEFT's LoRA layers still runs its adapter apart."""
    if layer is None or getattr(layer, "merged", False):
        return False
    return not getattr(layer, "disable_adapters", False)


def _is_fp32_on_gpu(module: nn.Module | None) -> bool:
    weight = next(_weights(module), None)
    if weight is None or weight.dtype != torch.float32:
        return False
    return weight.device.type in ("cuda", "mps", "xpu")


def _is_quantised(layer: nn.Module | None) -> bool:
    """Whether a linear layer stores under two bytes for each weight, however it packs them."""
    if layer is None or any(map(nn.parameter.is_lazy, _weights(layer))) or is_sharded(layer):
        return False
    return weight_bytes(layer) < 2 * prod(linear_widths(layer) or ())


def _is_eager(model: nn.Module | None) -> bool:
    """Whether a transformers model uses eager attention, though it has a fused kernel to choose."""
    chosen = getattr(getattr(model, "config", None), "_attn_implementation", None)
    return chosen == "eager" and bool(getattr(model, "_supports_sdpa", False))
