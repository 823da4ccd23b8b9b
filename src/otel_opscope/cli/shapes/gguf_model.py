"""Works out the passes and memory of `opscope shapes --model FILE.gguf`, from the file's header.

Each matrix counts as stored, with llama.cpp's 16-bit cache and 32-bit activations. Norms are left
out. A recurrent model is marked partial, and so is attention past a sliding window when the header
does not say which layers have one.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from math import prod

from otel_opscope.cli.diagnostics import blamed_on, tell
from otel_opscope.data.workload import Footprint, Gemm, Workload, WorkloadOp
from otel_opscope.formats.gguf import StoredTensor, read_header
from otel_opscope.ops.ggml_graph import product_dtype, weight_named
from otel_opscope.ops.step_cost import causal_work

_CACHE_WIDTH, _ACTIVATION_WIDTH = 2, 4  # llama.cpp's defaults
# One layer in so many sees the whole context. These files do not say so; llama.cpp's code does.
_FULL_LAYER_EVERY = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2, "cohere2": 4}
_TABLES = re.compile(r"token_embd|position_embd|token_types|per_layer_token_embd")
_RECURRENT = re.compile(r"ssm_|time_mix|shortconv")


class GgufModel:
    def __init__(self, source: str, *, on_cpu: bool) -> None:
        self._source = source
        self.dtype = "float32" if on_cpu else "float16"
        with blamed_on(source):
            self._settings, tensors = read_header(os.path.expanduser(source))
            self._family = str(self._settings.get("general.architecture"))
            if "token_embd.weight" not in tensors or not self._number("block_count"):
                raise ValueError("it is not a language model: it has no token_embd or block_count")
            self._layers = self._number("block_count") - self._number("nextn_predict_layers")
            if not 0 < self._layers <= len(tensors):
                raise ValueError(f"it has {len(tensors)} tensors for {self._layers} layers")
            self.max_context = self._number("context_length") or sys.maxsize
        self._is_encoder = self._setting("attention.causal") is False
        self._stored = tensors
        # Layers past the last are for speculative decoding.
        self._tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if not (found := re.match(r"blk\.(\d{1,9})\.", name)) or int(found[1]) < self._layers
        }

    def work_out(self, batch: int, context: int) -> tuple[dict[str, Workload], Footprint]:
        if context > self.max_context:
            tell(f"{self._source}: its header allows a context of only {self.max_context:,}")
        fresh = {"forward": context} if self._is_encoder else {"prefill": context, "decode": 1}
        with blamed_on(self._source):
            passes = {
                kind: Workload(kind, tuple(self._ops(batch, context, new)), batch * new)
                for kind, new in fresh.items()
            }
            return passes, self._footprint(batch, context)

    def _setting(self, name: str) -> object:
        return self._settings.get(f"{self._family}.{name}")

    def _number(self, name: str, layer: int = 0) -> int:
        """A count from the header, or 0 if it is not given. Some have a value for each layer."""
        value = self._setting(name) or 0
        if isinstance(value, tuple) and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or not 0 <= value < 2**32:
            raise ValueError(f"its {name} is not a count")
        return value

    def _ops(self, batch: int, context: int, new: int) -> Iterator[WorkloadOp]:
        rows, table = batch * new, self._tensors["token_embd.weight"]
        row_bytes = table.bytes * table.shape[0] // prod(table.shape)
        yield WorkloadOp("Embedding", 0, rows * (row_bytes + _ACTIVATION_WIDTH * table.shape[0]))
        for name, tensor in self._tensors.items():
            if _RECURRENT.search(name) and not name.endswith(".bias"):
                yield WorkloadOp("Recurrence", is_partial=True)
            weight = weight_named(name)
            is_matrix = name.endswith(".weight") and len(tensor.shape) > 1 and "norm" not in name
            if weight and is_matrix and not _TABLES.match(name) and weight.brick != "LmHead":
                yield self._product(weight.brick, tensor, rows)
        for layer in range(self._layers):
            if attention := self._attention(layer, batch, context, new):
                yield attention[0]
        if not self._is_encoder:
            yield self._product("LmHead", self._tensors.get("output.weight", table), batch)

    def _product(self, brick: str, weight: StoredTensor, rows: int) -> WorkloadOp:
        (k, n, *_), calls, read = (*weight.shape, 1), prod(weight.shape[2:]), weight.bytes
        if brick == "MoeExperts":  # as many are read as random routing would reach
            experts, calls = calls, min(calls, self._number("expert_used_count"))
            read = round(read * (1 - (1 - calls / experts) ** rows))
        flops, moved = 2 * rows * k * n * calls, read + _ACTIVATION_WIDTH * rows * calls * (k + n)
        dtype = product_dtype(weight.type)
        gemms = (Gemm(rows, k, n, calls, flops),)
        return WorkloadOp(brick, flops, moved, gemms, dtype * (dtype == "int8"), not calls)

    def _attention(
        self, layer: int, batch: int, context: int, new: int
    ) -> tuple[WorkloadOp, int] | None:
        """A layer's attention, and the bytes of its cache. None if the layer has no attention."""
        heads = self._number("attention.head_count", layer)
        key_heads = heads
        if self._setting("attention.head_count_kv") is not None:
            key_heads = self._number("attention.head_count_kv", layer)
        if not (heads and key_heads and f"blk.{layer}.attn_output.weight" in self._tensors):
            return None
        window = self._window(layer)
        key, value = (
            (window and self._number(f"attention.{part}_length_swa"))
            or self._number(f"attention.{part}_length")
            or self._number("embedding_length") // heads
            for part in ("key", "value")
        )
        work = causal_work([(context, new)], window or context, new, 1)
        pairs = context**2 if self._is_encoder else work.window_pairs
        is_latent = bool(self._number("attention.key_length_mla"))  # its values are in its keys
        key_bytes = _CACHE_WIDTH * key_heads * (key if is_latent else key + value)
        moved = key_bytes * work.window_keys + _ACTIVATION_WIDTH * new * heads * (key + value)
        is_unknown = window is None and context > self._number("attention.sliding_window")
        flops = 2 * (key + value) * heads * pairs
        op = WorkloadOp("FusedAttention", batch * flops, batch * moved)
        cache_bytes = batch * key_bytes * min(context, window or context) * (not self._is_encoder)
        return WorkloadOp(op.name, is_partial=True) if is_unknown else op, cache_bytes

    def _window(self, layer: int) -> int | None:
        """The length of a layer's sliding window: 0 if it has none, None if we cannot tell."""
        if not (window := self._number("attention.sliding_window")):
            return 0
        name = "attention.sliding_window_pattern"
        if isinstance(self._setting(name), tuple):
            return window * bool(self._number(name, layer))
        every = self._number(name) or _FULL_LAYER_EVERY.get(self._family)
        return every and window * (layer % every < every - 1)

    def _footprint(self, batch: int, context: int) -> Footprint:
        formats, active, tables = Counter[str](), 0, 0
        for name, tensor in self._stored.items():
            formats[tensor.type] += (count := prod(tensor.shape))
            if "_exps." in name and (experts := self._number("expert_count")):
                count = count * self._number("expert_used_count") // experts
            active += count * (name in self._tensors)
            is_head = name == "token_embd.weight" and "output.weight" not in self._tensors
            tables += count * bool(_TABLES.match(name) and (self._is_encoder or not is_head))
        layers = [self._attention(layer, batch, context, 1) for layer in range(self._layers)]
        is_known = not any(map(_RECURRENT.search, self._tensors))
        is_known &= not any(each[0].is_partial for each in layers if each)
        return Footprint(
            formats.total(),
            active,
            tables,
            sum(tensor.bytes for tensor in self._stored.values()),
            sum(each[1] for each in layers if each) if is_known else None,
            dict(formats.most_common()),
            {},
        )
