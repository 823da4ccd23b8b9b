"""vLLM's own capture code, at its default counts, over the stand-in for the CUDA driver."""

import gc
from types import SimpleNamespace

import pytest
import torch
from engines.cuda.conftest import pretend  # noqa: F401
from engines.cuda.scenes import answered, device_bricks, drops
from torch import nn
from vllm.compilation import cuda_graph
from vllm.compilation.breakable_cudagraph import (
    BreakableCUDAGraphWrapper,
    eager_break_during_capture,
)
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import BatchDescriptor, set_forward_context
from vllm.platforms import current_platform

import otel_opscope as opscope
from otel_opscope.engines.torch.served import layers as served
from otel_opscope.engines.vllm.model import WorkersModel

# With 40 layers, 51 sizes make 2,091 pieces. vLLM captures those first, and the largest first.
SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)][::-1]
DECODE_SIZES = [size for size in SIZES if size <= 256]
LAYERS, WIDTH, ATTENTION_NS = 40, 512, 50_000


@pytest.fixture
def without_gradients():
    with torch.inference_mode():
        yield


@pytest.fixture
def gpu(pretend, monkeypatch):  # noqa: F811
    """With what vLLM would get from CUDA and from its own compiled kernels."""
    machine, seen = pretend(device_timing="full", trace_every=4)
    monkeypatch.setattr(type(current_platform), "_global_graph_pool", (0, 1))
    monkeypatch.setattr(cuda_graph, "current_stream", lambda: None)
    monkeypatch.setattr(torch.ops._C, "weak_ref_tensor", lambda tensor: tensor, raising=False)
    attend = eager_break_during_capture(lambda _: machine.kernel("attention", ATTENTION_NS))
    with torch.library._scoped_library("opscope_test", "FRAGMENT") as library:
        library.define("attend(Tensor(a!) out) -> ()")
        library.impl("attend", attend, "Meta")
        gc.disable()  # as vLLM does while it captures
        yield machine, seen
        gc.enable()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, False) for _ in range(2))

    def forward(self, hidden):
        torch.ops.opscope_test.attend(hidden := self.qkv_proj(hidden))
        return self.o_proj(hidden)


def in_pieces(layers, wrap):
    """Split at each attention op, as vLLM's compiler splits a model."""
    products = [each for layer in layers for each in (layer.qkv_proj, layer.o_proj)]
    middle = [nn.Sequential(*products[at : at + 2]) for at in range(1, len(products) - 1, 2)]
    first, *others = map(wrap, (products[0], *middle, products[-1]))

    def forward(hidden):
        hidden = first(hidden)
        for piece in others:
            torch.ops.opscope_test.attend(hidden)
            hidden = piece(hidden)
        return hidden

    return forward


@pytest.mark.parametrize("pieces", ["piecewise", "breakable"])
def test_full_graphs_and_pieces_all_have_twins(gpu, pieces):
    (machine, seen), config = gpu, VllmConfig()
    layers = opscope.instrument(nn.Sequential(*(Layer() for _ in range(LAYERS))).to("meta"))
    if pieces == "breakable":
        model = BreakableCUDAGraphWrapper(layers.forward, config)
    else:
        split = in_pieces(
            layers,
            lambda piece: cuda_graph.CUDAGraphWrapper(piece, config, CUDAGraphMode.PIECEWISE),
        )
        model = cuda_graph.CUDAGraphWrapper(split, config, CUDAGraphMode.FULL)

    def run(mode, size):
        batch = BatchDescriptor(size, uniform=mode == CUDAGraphMode.FULL)
        with set_forward_context(None, config, cudagraph_runtime_mode=mode, batch_descriptor=batch):
            model(inputs[size])

    inputs = {size: torch.empty(size, WIDTH, device="meta") for size in SIZES}
    for mode, sizes in ((CUDAGraphMode.PIECEWISE, SIZES), (CUDAGraphMode.FULL, DECODE_SIZES)):
        for size in sizes:
            run(mode, size)
            assert torch._C._len_torch_dispatch_stack() == 1  # the stand-in's own
    assert len(machine.graphs) == len(SIZES) * (LAYERS + 1) + len(DECODE_SIZES)

    served = {"mixed": (CUDAGraphMode.PIECEWISE, 512), "decode": (CUDAGraphMode.FULL, 8)}
    for kind, (mode, size) in served.items():
        machine.synchronize()
        machine.ran.clear()
        for _ in range(9):
            with opscope.step(kind, sequences=size):
                run(mode, size)
                machine.synchronize()
        assert machine.ran == ["linear", "attention", "linear"] * LAYERS * 9
        profile = answered(machine)
        bricks = device_bricks(profile, kind)
        assert "CudaGraph" not in bricks
        row = bricks["Linear"]
        assert row.count == 8 * 2 * LAYERS  # the ninth step is yet to be stood for
        assert row.flops / row.count == 2 * size * WIDTH * WIDTH
        assert row.total_ns / row.count == pytest.approx(size * WIDTH * WIDTH / 4, rel=0.01)
        assert {span.attributes["opscope.module"] for span in seen.spans("Linear")} >= {
            f"{at}.{name}" for at in range(LAYERS) for name in ("qkv_proj", "o_proj")
        }
    assert drops(profile) == {}


def test_a_compiled_step_that_the_device_times_knows_its_batch(gpu):
    machine, _ = gpu
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(mode=3),
        device_config=SimpleNamespace(device_type="cuda"),
    )
    scheduled = SimpleNamespace(
        num_scheduled_tokens={"a": 5},
        scheduled_new_reqs=[SimpleNamespace(req_id="a", num_computed_tokens=2)],
        scheduled_cached_reqs=SimpleNamespace(req_ids=[], num_computed_tokens=[]),
    )
    layer = Layer().to("meta")
    model, known = WorkersModel(layer, "tiny", config), []
    for _ in range(8):
        with opscope.step("prefill") as step:
            running = model.begin(step, scheduled)
            known.append((lengths := served.batch.get()) and lengths.causal(None))
            running.end()
            assert served.batch.get() is None
        machine.synchronize()
    # Five queries after two cached tokens see 3, 4, 5, 6 and 7 of the 7 keys.
    assert known == [None, None, None, (25, 7)] * 2
