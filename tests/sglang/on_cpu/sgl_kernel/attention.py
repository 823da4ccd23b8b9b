"""The two kernels of SGLang's `intel_amx` attention, in torch. A cache is slot, head and width."""

import torch
from torch.nn.functional import scaled_dot_product_attention

_KERNELS = torch.library.Library("sgl_kernel", "FRAGMENT")
_KERNELS.define(
    "decode_attention_cpu(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, float k_scale,"
    " float v_scale, Tensor(c!) out, Tensor k, Tensor v, Tensor slots, Tensor scratch,"
    " Tensor table, Tensor rows, Tensor lengths, float scale, float cap, bool cross, int window,"
    " Tensor? encoded, Tensor? sinks) -> ()"
)


def _attend(queries, caches, slots, scale):
    mask = torch.ones(len(queries), len(slots), dtype=torch.bool).tril(len(slots) - len(queries))
    by_head = (x.transpose(0, 1)[None] for x in (queries, *(each[slots] for each in caches)))
    found = scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
    return found[0].transpose(0, 1)


def _decode(q, keys, values, _, __, out, k, v, slots, ___, table, rows, lengths, scale, *____):
    keys[slots], values[slots] = k, v
    for at, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        out[at] = _attend(q[at, None], (keys, values), table[row, :length], scale)[0]


def _extend(q, _, __, out, keys, values, ___, ____, table, rows, lengths, new, starts, *rest):
    for row, length, count, start in zip(rows, lengths, new, starts, strict=True):
        part = slice(start, start + count)
        out[part] = _attend(q[part], (keys, values), table[row, :length], rest[1])


_KERNELS.impl("decode_attention_cpu", _decode, "CPU")
torch.ops.sgl_kernel.extend_attention_cpu = _extend  # prompts are not compiled
