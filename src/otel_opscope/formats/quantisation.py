"""Reads which format each layer of a checkpoint is stored in.

Every tool writes its own `quantization_config`. Each becomes a `Scheme`: a format for the linear
layers in general, formats for layers that it names, and the layers that it leaves alone. A format's
size includes its scales and zero points, so MXFP4 is 4.25 bits. `_READERS` lists the tools that are
known; the weights of any other have an unknown size.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from otel_opscope.ops.weight_formats import WHOLE, Format, Matrix

Settings = Mapping[str, Any]
_ROW = (1, WHOLE)
_FP8 = Format("fp8", 8, block_bits=32, computes_in="float8")
_MXFP8 = Format("mxfp8", 8, (1, 32), 8, "float8")
_MXFP4 = Format("mxfp4", 4, (1, 32), 8)
_NVFP4 = Format("nvfp4", 4, (1, 16), 8, "float4")
_INT8 = Format("int8", 8, _ROW, 32, "int8")
_EXCLUDING = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"),
    *("llm_int8_skip_modules", "skip_modules"),
)
_FP8_KEYS = ("quant_method", "weight_block_size", "modules_to_not_convert", "ignored_layers")
_IS_REGEX = re.compile(r"[\\(|$^+\[]")


@dataclass
class Scheme:
    """One quantiser's choice of format for each layer of a model."""

    usual: Format | None
    named: dict[str, Format | None] = field(default_factory=dict)
    """By pattern. None leaves a layer as it was, and comes before any format."""
    kinds: tuple[str, ...] = ("linear", "experts")
    """The kinds of layer that get the usual format."""
    for_experts: Format | None = None
    cache_bits: int | None = None

    def format_of(self, matrix: Matrix) -> Format | None:
        found = list(self._matches(matrix.names))
        if None in found:
            return None
        if found and (matrix.kind not in ("router", "table") or matrix.kind in self.kinds):
            return found[0]
        if matrix.kind == "experts" and self.for_experts:
            return self.for_experts
        return self.usual if matrix.kind in self.kinds else None

    def _matches(self, names: tuple[str, ...]) -> Iterable[Format | None]:
        """The formats named for a layer. Whole parts match: `gate` is not in `mlp.gate_proj`."""
        for name in names:
            parts = name.split(".")
            for end in range(len(parts), 0, -1):
                runs = (".".join(parts[start:end]) for start in range(end))
                yield from (self.named[run] for run in runs if run in self.named)
            yield from (chosen for fits, chosen in self._patterns if fits(name))

    @cached_property
    def _patterns(self) -> list[tuple[Callable[[str], object], Format | None]]:
        found: list[tuple[Callable[[str], object], Format | None]] = []
        for pattern, chosen in self.named.items():
            if pattern.startswith("re:") or _IS_REGEX.search(pattern):
                found.append((re.compile(pattern.removeprefix("re:")).match, chosen))
            elif "*" in pattern:
                words = ".*".join(map(re.escape, pattern.lstrip(".").split("*")))
                found.append((re.compile(rf"(^|\.){words}(\.|$)").search, chosen))
        return found


def read_schemes(config: Settings, beside: Settings | None) -> list[Scheme]:
    """Reads a model's config, and a quantiser's own file. The first scheme with a format wins."""
    holders = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config", "quantization")
    inside = next((each[key] for each in holders for key in keys if each.get(key)), None)
    given = [_flat(each) for each in (beside, inside) if each]
    chosen = [each for each in given if _method(each) == "modelopt"][:1]
    # ModelOpt may quantise some layers of an FP8 checkpoint again: those it leaves are still FP8.
    if chosen and given[-1].get("quant_method") == "fp8" and "weight_block_size" in given[-1]:
        chosen.append({key: given[-1].get(key) for key in _FP8_KEYS})
    schemes = list(map(_scheme, chosen or given[-1:]))
    if schemes and config.get("expert_dtype") == "fp4":  # DeepSeek's
        schemes[-1].for_experts = _MXFP4._replace(computes_in="float8")
    if schemes and schemes[-1].usual == _MXFP4 and config["model_type"] == "gpt_oss":
        schemes[-1].kinds = ("experts",)  # whether or not it lists the rest
    return schemes


def _flat(settings: object) -> Settings:
    if not isinstance(settings, dict):
        raise ValueError(f"its quantisation must be an object, not {settings!r}")
    inner = settings.get("quantization")
    return {**settings, **inner} if isinstance(inner, dict) else settings


def _method(settings: Settings) -> str:
    if "quant_algo" in settings or "kv_cache_quant_algo" in settings:
        return "modelopt"
    if method := settings.get("quant_method"):
        return str(method).lower().replace("_", "-")
    signs = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "w_bit": "awq"}
    signs |= {"desc_act": "gptq", "config_groups": "compressed-tensors", "bits": "mlx"}
    return next((method for key, method in signs.items() if key in settings), "unnamed")


def _scheme(settings: Settings) -> Scheme:
    method = _method(settings)
    try:
        scheme = _READERS[method](settings) if method in _READERS else Scheme(_unknown(method))
        for key in _EXCLUDING:
            names = settings.get(key) or ()
            for name in [names] if isinstance(names, str) else names:
                scheme.named[name.removesuffix(".weight")] = None
        scheme.format_of(Matrix(("",), "linear"))  # finds a bad pattern now
        cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
        if isinstance(cache, dict):
            scheme.cache_bits = _count(cache, "num_bits", 8)
        elif bits := re.search(r"(?:FP|INT)([48])", str(cache).upper()):
            scheme.cache_bits = int(bits[1])
    except (AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"its {method} quantisation cannot be read: {error}") from None
    return scheme


def _unknown(name: object) -> Format:
    return Format(str(name), None)


def _count(settings: Settings, key: str, otherwise: int | None = None) -> int:
    """A number of bits, or a group's size, for which -1 means a whole row."""
    value = otherwise if settings.get(key) is None else settings[key]
    if type(value) is not int or value < (-1 if "size" in key else 1):
        raise ValueError(f"{key} must be a positive whole number, not {value!r}")
    return max(WHOLE, value)


def _block(sides: Any) -> tuple[int, int]:
    rows, columns = (_count({"block size": side}, "block size") for side in sides)
    return rows, columns


def _integers(bits: int, group: int, zero_bits: float = 0) -> Format:
    """Integer weights, with a 16-bit scale for each group of a row."""
    return Format(f"int{bits}", bits, (1, group), 16 + zero_bits)


def _fp8(settings: Settings) -> Scheme:
    block = _block(settings.get("weight_block_size") or (WHOLE, WHOLE))
    return Scheme(_MXFP8 if block == _MXFP8.block else _FP8._replace(block=block))


def _awq(settings: Settings) -> Scheme:
    bits = _count(settings, "w_bit" if "w_bit" in settings else "bits", 4)
    group = _count(settings, "q_group_size" if "q_group_size" in settings else "group_size", 128)
    return Scheme(_integers(bits, group, bits if settings.get("zero_point", True) else 0))


def _gptq(settings: Settings) -> Scheme:
    """Reads GPTQ's and AutoRound's settings. They store zero points even where all are equal."""

    def stored(changes: Settings) -> Format | None:
        given = {**settings, **changes}
        bits, group = _count(given, "bits", 4), _count(given, "group_size", 128)
        if str(given.get("data_type")).startswith(("mx", "nv")):
            return None if bits >= 16 else Format(f"fp{bits}", bits, (1, group), 8)
        return None if bits >= 16 else _integers(bits, group, bits)

    scheme = Scheme(stored({}))
    for rule, changes in (settings.get("dynamic") or {}).items():
        pattern = "re:" + re.sub(r"^[-+]:", "", rule)
        scheme.named[pattern] = None if rule.startswith("-:") else stored(changes)
    scheme.named |= {k: stored(v) for k, v in (settings.get("extra_config") or {}).items()}
    if only := settings.get("modules_in_block_to_quantize"):
        names = [name for each in only for name in ([each] if isinstance(each, str) else each)]
        scheme = Scheme(None, dict.fromkeys(names, scheme.usual) | scheme.named)
    scheme.kinds += ("head",) * bool(settings.get("lm_head"))
    return scheme


def _bitsandbytes(settings: Settings) -> Scheme:
    if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
        return Scheme(_INT8)
    # Each 256 scales are themselves quantised to 8 bits, and share a float32.
    scale_bits = 8 + 32 / 256 if settings.get("bnb_4bit_use_double_quant") else 32
    return Scheme(Format(str(settings.get("bnb_4bit_quant_type", "fp4")), 4, (1, 64), scale_bits))


def _compressed_tensors(settings: Settings) -> Scheme:
    scheme = Scheme(None)
    if (sparse := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return Scheme(_unknown(sparse))
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        chosen = _described(weights, group.get("input_activations"))
        for target in group.get("targets") or ["Linear"]:
            if target == "Linear":
                scheme.usual = chosen
            else:
                scheme.named[target] = chosen
    # It lists what it leaves alone, the head included.
    scheme.kinds += ("head",) * bool(settings.get("ignore"))
    return scheme


def _described(weights: Settings, inputs: Settings | None) -> Format:
    """The format that compressed-tensors' words for weights and inputs describe."""
    bits, is_float = _count(weights, "num_bits", 8), weights.get("type") == "float"
    group = _count(weights, "group_size", WHOLE)
    block = (1, group) if group or weights.get("strategy") == "channel" else (WHOLE, WHOLE)
    block = _block(weights.get("block_structure") or block)
    scale_bits = 8 if is_float and group in (16, 32) else 16
    zero_bits = 0 if weights.get("symmetric", True) else bits
    narrow = f"{inputs.get('type', 'int')}{_count(inputs, 'num_bits', 8)}" if inputs else ""
    name = f"{'fp' if is_float else 'int'}{bits}"
    return Format(name, bits, block, scale_bits + zero_bits, "" if "16" in narrow else narrow)


def _quark(settings: Settings) -> Scheme:
    def numbers(given: Settings | None) -> Settings | None:
        if not (given and (found := re.match(r"(?:mx|u)?(fp|int)([1-8])(?!\d)", given["dtype"]))):
            return None
        return {
            "type": "float" if found[1] == "fp" else "int",
            "num_bits": int(found[2]),
            "strategy": str(given.get("qscheme")).removeprefix("per_"),
            "group_size": given.get("group_size"),
            "symmetric": given.get("symmetric") is not False,
        }

    def stored(layer: Settings) -> Format | None:
        if isinstance(layer.get("weight"), list):  # quantised twice over
            return _unknown("quark")
        weights = numbers(layer.get("weight"))
        return _described(weights, numbers(layer.get("input_tensors"))) if weights else None

    named = {k: stored(v) for k, v in (settings.get("layer_quant_config") or {}).items()}
    return Scheme(stored(settings["global_quant_config"]), named)


def _modelopt(settings: Settings) -> Scheme:
    def stored(layer: Settings) -> Format | None:
        algorithm = str(layer.get("quant_algo") or "MIXED_PRECISION").upper()
        if algorithm == "MIXED_PRECISION":
            return None
        known = (chosen for words, chosen in _MODELOPT.items() if re.search(words, algorithm))
        chosen = next(known, _unknown(algorithm))
        if chosen.bits == 4 and chosen.name != "mxfp4":
            chosen = chosen._replace(block=(1, _count(layer, "group_size", chosen.block[1])))
        if narrow := re.search(r"W4A8|A16|_WO$", algorithm):
            chosen = chosen._replace(computes_in="float8" if narrow[0] == "W4A8" else "")
        return chosen

    layers = settings.get("quantized_layers") or {}
    return Scheme(stored(settings), {name: stored(layer) for name, layer in layers.items()})


def _hqq(settings: Settings) -> Scheme:
    def stored(layer: Settings) -> Format:
        given = layer["weight_quant_params"]
        return _integers(_count(given, "nbits"), _count(given, "group_size", WHOLE), 16)

    given = settings["quant_config"]
    if "weight_quant_params" in given:
        return Scheme(stored(given))
    return Scheme(None, {name: layer and stored(layer) for name, layer in given.items()})


def _mlx(settings: Settings) -> Scheme:
    """Reads MLX's settings, which cover tables and routers, and have a layer's under its name."""

    def stored(layer: Settings) -> Format:
        modes = {"mxfp4": _MXFP4, "mxfp8": _MXFP8, "nvfp4": _NVFP4}
        if chosen := modes.get(layer.get("mode", "")):
            return chosen._replace(computes_in="")
        return _integers(_count(layer, "bits"), _count(layer, "group_size", 64), 16)

    layers = {k: v for k, v in settings.items() if isinstance(v, dict) or v is False}
    named = {name: stored(layer) if layer else None for name, layer in layers.items()}
    return Scheme(stored(settings), named, ("linear", "experts", "router", "head", "table"))


def _quanto(settings: Settings) -> Scheme:
    name = settings.get("weights", "int8")
    rows = {"int8": _integers(8, WHOLE), "float8": Format("fp8", 8, _ROW, 16)}
    groups = {"int4": _integers(4, 128, 16), "int2": _integers(2, 128, 16)}
    return Scheme((rows | groups).get(name, _unknown(f"quanto {name}")))


def _torchao(settings: Settings) -> Scheme:
    given = settings["quant_type"]
    if isinstance(given, str):
        name, options = given, settings.get("quant_type_kwargs") or {}
    else:
        name, options = given["default"]["_type"], given["default"].get("_data") or {}
    words = name.lower().replace("_", "")
    inputs = re.match(r"(int8|float8)(dynamic|static)activation", words)
    if "int4weight" in words:
        chosen = _integers(4, _count(options, "group_size", 128), 16)
    elif weights := re.search(r"(int8|float8)weight", words):
        chosen = (_INT8 if weights[1] == "int8" else _FP8)._replace(block=_ROW)
    else:
        chosen = _unknown(f"torchao {name}")
    return Scheme(chosen._replace(computes_in=inputs[1] if inputs else ""))


def _always(chosen: Format) -> Callable[[Settings], Scheme]:
    return lambda _: Scheme(chosen)


# Words in a `quant_algo`. The first that matches decides.
_MODELOPT = {
    "NVFP4": _NVFP4,
    "MXFP4": _MXFP4._replace(computes_in="float4"),
    "MXFP8": _MXFP8,
    "^FP8_PER_CHANNEL": _FP8._replace(block=_ROW),
    "^FP8_(PB|BLOCK)": _FP8._replace(block=(128, 128)),
    "^FP8$": _FP8,
    "^(W4A|INT4)": _integers(4, 128),
    "^(W8A|INT8)": _INT8,
}
_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "mxfp8": _always(_MXFP8),
    "fbgemm-fp8": _always(_FP8._replace(block=_ROW)),
    "mxfp4": _always(_MXFP4),
    "nvfp4": _always(_NVFP4),
    "eetq": _always(_integers(8, WHOLE)),
    "bitnet": _always(Format("ternary", 2, block_bits=16, computes_in="int8")),
    "awq": _awq,
    **dict.fromkeys(("gptq", "auto-round"), _gptq),
    **dict.fromkeys(("bitsandbytes", "bitsandbytes-4bit", "bitsandbytes-8bit"), _bitsandbytes),
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "modelopt": _modelopt,
    "hqq": _hqq,
    "mlx": _mlx,
    "quanto": _quanto,
    "torchao": _torchao,
}
