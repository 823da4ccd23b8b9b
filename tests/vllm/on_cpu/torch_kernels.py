"""Lets PyPI's vLLM, which is built for CUDA, serve on a CPU: torch stands in for its C++ kernels.

All else is vLLM's own. Its Triton kernels run in Triton's interpreter.
"""

import os

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from vllm.platforms.cpu import CpuPlatform


def store(keys, values, key_cache, value_cache, slots, *_):
    """A cache's dimensions are block, head, position in the block, and width."""
    is_real, block_size = slots >= 0, key_cache.shape[2]
    blocks, positions = slots[is_real] // block_size, slots[is_real] % block_size
    for cache, new in ((key_cache, keys), (value_cache, values)):
        cache[blocks, :, positions] = new[: len(slots)][is_real]


def attend(queries, key_cache, value_cache, out, starts, lengths, scale, is_causal, *rest):
    alibi, window, tables, soft_cap, _, sinks, *_ = rest
    assert (alibi, sinks, bool(soft_cap), is_causal) == (None, None, False, True)
    for at, length in enumerate(lengths.tolist()):
        rows, positions = slice(starts[at], starts[at + 1]), torch.arange(length)
        if not (new := len(queries[rows])):
            continue
        blocks = tables[at, positions // key_cache.shape[2]].long()
        held = (each[blocks, :, positions % each.shape[2]] for each in (key_cache, value_cache))
        distance = positions[-new:, None] - positions
        mask = (distance >= 0) & (distance < (window if window > 0 else length))
        by_head = (each.transpose(0, 1)[None] for each in (queries[rows], *held))
        found = scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
        out[rows] = found[0].transpose(0, 1)


def attend_to_latents(out, queries, cache, scale, tables, lengths):
    for at, length in enumerate(lengths.tolist()):
        latents = cache[tables[at].long()].flatten(0, -2)[:length]
        out[at] = (queries[at] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


def run_experts(out, rows, gate_up, down, _, __, shares, chosen, *___):
    gate, up = torch.einsum("rk,renk->ren", rows, gate_up[chosen]).chunk(2, -1)
    out[:] = torch.einsum("ren,rekn,re->rk", silu(gate) * up, down[chosen], shares)


class TorchOnCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        vars(torch.ops._C).update(
            dict.fromkeys(("init_cpu_memory_env", "get_scheduler_metadata"), lambda *_: None),
            cpu_attn_reshape_and_cache=store,
            cpu_attention_with_kv_cache=attend,
            mla_decode_kvcache=attend_to_latents,
            prepack_moe_weight=lambda weight, packed, _: packed.copy_(weight),
            cpu_fused_moe=run_experts,
        )

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        scheduler, parallel = config.scheduler_config, config.parallel_config
        for_a_gpu = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(config)
        if os.environ.get("WITH_GPU_DEFAULTS"):  # steps overlap, in the engine's process
            scheduler.async_scheduling, parallel.distributed_executor_backend = for_a_gpu
