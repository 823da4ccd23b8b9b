"""The Llama that the GPU benchmark decodes with, and its kernels' times by torch.profiler."""

import difflib
import inspect
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch.profiler import ProfilerActivity, profile, record_function
from transformers.models.llama import modeling_llama

SIZES = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}
BATCH, CONTEXT, DEVICE = 8, 1024, "cuda"
ACTIVITIES = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
# By the last word of a module's path. It is written out so as not to depend on our own naming.
_BRICKS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "QkvProjection"),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "norm"), "RmsNorm"),
    **dict.fromkeys(map(str, range(SIZES["num_hidden_layers"])), "Residual"),
    "o_proj": "OutputProjection",
    "gate_proj": "GateProjection",
    "up_proj": "UpProjection",
    "down_proj": "DownProjection",
    "mlp": "Activation",
    "self_attn": "AttentionGlue",
    "rotary_emb": "RopeEmbedding",
    "embed_tokens": "Embedding",
    "lm_head": "LmHead",
}


class Decoder:
    """Each step feeds back its tokens, at the same context, so that all steps are alike."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            config = transformers.LlamaConfig(**SIZES)
            self.model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
            self.prompt = torch.randint(3, config.vocab_size, (BATCH, CONTEXT))
            self.tokens = self.prompt[:, -1:].clone()
            self._given = {
                "position_ids": torch.full((BATCH, 1), CONTEXT),
                "attention_mask": torch.ones(BATCH, 1, 1, CONTEXT + 1, dtype=torch.bool),
            }
        names = inspect.signature(self.model.forward).parameters
        self._cache = transformers.DynamicCache(config=config)
        self._given["cache" if "cache" in names else "past_key_values"] = self._cache
        given = {name: each for name, each in self._given.items() if each is self._cache}
        self.model(self.prompt, logits_to_keep=1, **given)
        self._filled = [(layer.keys, layer.values) for layer in self._cache.layers]

    def eager(self) -> None:
        for layer, held in zip(self._cache.layers, self._filled, strict=True):
            layer.keys, layer.values = held
        self.tokens.copy_(self.model(self.tokens, **self._given).logits.argmax(-1))

    def capture(self, pool: Any = None) -> Any:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            self.eager()
        return graph

    def kernel_ns(self, graph: Any, steps: int = 5) -> tuple[Counter[str], Counter[str]]:
        """Each brick's time in one eager step, and in one replay."""
        with self._annotated():
            eager = _kernels(self.eager, steps)
        replayed = _kernels(graph.replay, steps)
        # A replay runs the eager step's kernels, in their order, but no module is called.
        names = ([name for name, _, _ in each] for each in (eager, replayed))
        bricks = {
            at + n: eager[source + n][1]
            for source, at, size in difflib.SequenceMatcher(
                None, *names, False
            ).get_matching_blocks()
            for n in range(size)
        }
        in_eager, in_graph = Counter[str](), Counter[str]()
        for _, brick, ns in eager:
            in_eager[brick] += ns / steps
        for at, (_, _, ns) in enumerate(replayed):
            in_graph[bricks.get(at, "Unattributed")] += ns / steps
        return in_eager, in_graph

    @contextmanager
    def _annotated(self) -> Iterator[None]:
        with ExitStack() as undo:
            places = [
                (module, "forward", _BRICKS[word])
                for path, module in self.model.named_modules()
                if (word := path.rpartition(".")[2]) in _BRICKS
            ]
            places += [(modeling_llama, "apply_rotary_pos_emb", "RopeEmbedding")]
            for owner, name, brick in [*places, (self._cache, "update", "KvCache")]:
                undo.enter_context(patch.object(owner, name, _named(brick, getattr(owner, name))))
            functions = modeling_llama.ALL_ATTENTION_FUNCTIONS
            attention = _named("FusedAttention", functions["sdpa"])
            undo.enter_context(patch.dict(functions._local_mapping, sdpa=attention))
            yield


def _named(brick: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with record_function(brick):
            return function(*args, **kwargs)

    return annotated


def _kernels(step: Callable[[], None], steps: int) -> list[tuple[str, str, float]]:
    """Each one's name, brick and time, in the order that they ran."""
    with profile(activities=ACTIVITIES) as profiler:
        for _ in range(steps):
            step()
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        return kernels_in(json.loads(Path(path).read_text())["traceEvents"])


def kernels_in(events: list[dict[str, Any]]) -> list[tuple[str, str, float]]:
    def of(*kinds: str) -> list[dict[str, Any]]:
        return sorted((each for each in events if each.get("cat") in kinds), key=lambda e: e["ts"])

    issued = {e["args"].get("correlation"): e["ts"] for e in of("cuda_runtime", "cuda_driver")}
    ranges, found = of("user_annotation")[::-1], []
    for kernel in of("kernel", "gpu_memcpy", "gpu_memset"):
        at = issued.get(kernel["args"].get("correlation"), -1)
        inside = (each["name"] for each in ranges if each["ts"] <= at <= each["ts"] + each["dur"])
        found.append((kernel["name"], next(inside, "Unattributed"), kernel["dur"] * 1000))
    return found
