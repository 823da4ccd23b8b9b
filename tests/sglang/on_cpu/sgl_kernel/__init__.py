"""Stands in for SGLang's compiled kernels, which it imports on a CPU even where it calls none.

Only compiled code and speculative decoding call any. These take drafts as a chain, and not a tree.
"""

from functools import partial

import torch

from sgl_kernel import attention  # noqa: F401

# SGLang's LoRA code pins memory, which takes a GPU's driver.
torch.Tensor.pin_memory = lambda tensor: tensor
for _name in ("tensor", "zeros", "empty"):
    _make = getattr(torch, _name)
    setattr(torch, _name, lambda *args, _make=_make, pin_memory=None, **more: _make(*args, **more))


def __getattr__(name):
    if name.endswith("_cpu"):
        return partial(_refuse, name)
    raise AttributeError(name)


def _refuse(name, *_, **__):
    raise NotImplementedError(f"sgl_kernel.{name} is not installed")


def assign_extend_cache_locs_cpu(rows, table, starts, ends, out, _):
    places = torch.cat([table[row, a:b] for row, a, b in zip(rows, starts, ends, strict=True)])
    out[: len(places)] = places


def assign_req_to_token_pool_cpu(rows, table, starts, ends, places, _):
    parts = places.split((ends - starts).tolist())
    for row, start, part in zip(rows, starts, parts, strict=True):
        table[row, start : start + len(part)] = part


def copy_all_layer_kv_cache_cpu(*_, **__):
    """What is accepted of a chain is in its place already."""


def fill_accept_out_cache_loc_cpu(accepted, places, out, *_):
    kept = places[accepted[accepted >= 0]]
    out[: len(kept)] = kept


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **given):
    chosen = given["target_predict"].view_as(candidates)
    predicts[: chosen.numel()] = chosen.flatten()
    accept_token_num[:] = (candidates[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1)
    for row, count in enumerate(accept_token_num.tolist()):
        accept_index[row, : count + 1] = given["retrive_index"][row, : count + 1]
