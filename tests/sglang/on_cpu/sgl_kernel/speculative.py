"""Also lets SGLang's torch attention verify a chain of drafts, as if it were more of the prompt."""

import copy

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

from sgl_kernel import __getattr__  # noqa: F401

_extend = TorchNativeAttnBackend.forward_extend


def reconstruct_indices_from_tree_mask(_, lengths, positions, index, child, sibling, rows, drafts):
    positions[:] = (lengths[:, None] + torch.arange(drafts)).flatten()
    index[:] = torch.arange(rows * drafts).view_as(index)


def _extend_or_verify(self, q, k, v, layer, batch, *args, **kwargs):
    if batch.forward_mode.is_target_verify():
        batch, drafts = copy.copy(batch), batch.spec_info.draft_token_num
        batch.extend_prefix_lens, batch.seq_lens = batch.seq_lens, batch.seq_lens + drafts
        batch.extend_seq_lens = torch.full_like(batch.seq_lens, drafts)
    return _extend(self, q, k, v, layer, batch, *args, **kwargs)


TorchNativeAttnBackend.forward_extend = _extend_or_verify
