"""What ops in a capture are called and cost, under both `no_grad` and `inference_mode`."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from engines.cuda.scenes import answered, decode, device_bricks
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import otel_opscope as opscope

FP8, BF16, I32 = torch.float8_e4m3fn, torch.bfloat16, torch.int32
H100_TERAFLOPS = {"float32": 67, "tfloat32": 494.5, "bfloat16": 989.5, "float8": 1979, "int8": 1979}


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture
def captured(pretend):
    """`captured(call)` gives the bricks of a graph of that call, with the cost of one replay."""
    machine, _ = pretend(device_timing="full")

    def bricks(call):
        with machine.capturing() as graph:
            call()
        decode(machine, graph, steps=3)
        return {
            name: SimpleNamespace(
                cost=(row.flops and row.flops // row.count, row.bytes and row.bytes // row.count),
                teraflops=row.flops and row.floor_ns and row.flops / row.floor_ns / 1e3,
                category=row.category,
            )
            for name, row in device_bricks(answered(machine)).items()
        }

    bricks.machine = machine
    return bricks


@pytest.mark.parametrize(
    ("call", "shapes", "bricks"),
    [
        (torch.matmul, [(2, 3, 16), (16, 8)], {"Linear"}),
        (torch.matmul, [(2, 4, 3, 16), (2, 4, 16, 8)], {"aten::bmm"}),
        (F.linear, [(2, 3, 16), (8, 16)], {"Linear"}),
        (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 3, 16), (2, 8, 16)], None),
        (lambda a, b: torch.einsum("...k,kj->...j", a, b), [(2, 3, 16), (16, 8)], None),
        (lambda a, b: F.conv2d(a, b, None, 2, 1, 1, 2), [(2, 4, 9, 9), (6, 2, 3, 3)], {"Conv"}),
        (lambda a, b: F.conv1d(a, b, dilation=2), [(2, 4, 9), (6, 4, 3)], {"Conv"}),
    ],
)
def test_a_composite_op_costs_what_torch_counts(captured, call, shapes, bricks):
    with FlopCounterMode(display=False) as oracle:
        out = call(*map(torch.ones, shapes))
    given = [empty(*shape) for shape in shapes]
    costed = {name: row.cost for name, row in captured(lambda: call(*given)).items() if row.cost[0]}
    moved = 2 * sum(each.numel() for each in (*given, out))
    assert list(costed.values()) == [(oracle.get_total_flops(), moved)]
    assert costed.keys() <= (bricks or {"aten::bmm", "aten::einsum"})


def test_an_einsum_that_is_no_product_has_no_products_cost(captured):
    a = empty(4, 8)
    found = captured(lambda: torch.einsum("ij,kl->", a, a))
    assert found
    assert all((row.cost[0] or 0) <= 2 for row in found.values())


N = 4096  # large enough to be bound by compute, so that the floor shows which peak applied


def test_an_fp8_product_has_fp8s_peak_and_writes_a_wide_output(captured):
    a, b, scale = empty(N, N, dtype=FP8), empty(N, N, dtype=FP8).t(), empty(dtype=torch.float32)
    row = captured(lambda: torch._scaled_mm(a, b, scale, scale, out_dtype=BF16))["Linear"]
    assert row.cost == (2 * N**3, (1 + 1 + 2) * N * N + 2 * 4)
    assert row.teraflops == pytest.approx(H100_TERAFLOPS["float8"], rel=1e-3)


@pytest.fixture
def precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize(("setting", "dtype"), [("highest", "float32"), ("high", "tfloat32")])
def test_float32_has_the_peak_that_torch_allows(captured, precision, setting, dtype, in_module):
    precision(setting)
    layer, x = nn.Linear(N, N, bias=False, device="meta"), empty(N, N, dtype=torch.float32)
    model = nn.Sequential(layer)
    if in_module:
        opscope.instrument(model)
    row = captured(lambda: model(x))["Linear"]
    assert row.teraflops == pytest.approx(H100_TERAFLOPS[dtype], rel=1e-3)


def test_a_float32_convolution_runs_on_tensor_cores_by_default(captured):
    x, weight = empty(64, 512, 16, 16, dtype=torch.float32), empty(512, 512, 3, 3).float()
    row = captured(lambda: F.conv2d(x, weight))["Conv"]
    assert row.teraflops == pytest.approx(H100_TERAFLOPS["tfloat32"], rel=1e-3)


@pytest.mark.parametrize(("stored", "dtype"), [(FP8, "float8"), (torch.int8, "int8")])
def test_a_layer_with_narrow_weights_has_their_peak(captured, stored, dtype):
    class Narrow(nn.Module):
        def __init__(self):
            super().__init__()
            self.in_features = self.out_features = N
            self.weight = nn.Parameter(empty(N, N, dtype=stored), requires_grad=False)

        def forward(self, x):
            return x.clone()

    model, x = opscope.instrument(nn.Sequential(Narrow())), empty(N, N)
    row = captured(lambda: model(x))["Linear"]
    assert row.cost == (2 * N**3, (2 + 1 + 2) * N * N)
    assert row.teraflops == pytest.approx(H100_TERAFLOPS[dtype], rel=1e-3)


M, K, WIDE = 8, 256, 64
PRODUCT, IN, OUT, INT4 = 2 * M * K * WIDE, 2 * M * K, 2 * M * WIDE, K * WIDE // 2
X, Y, SCALES, GAIN = empty(M, K), empty(M, WIDE), empty(2, WIDE), empty(K)
ONE, PACKED = empty(1, dtype=torch.float32), empty(K // 16, 2 * WIDE, dtype=I32)
X8, W8 = empty(M, K, dtype=FP8), empty(WIDE, K, dtype=FP8).t()
X4, W4 = (empty(rows, K // 2, dtype=torch.uint8) for rows in (M, WIDE))
ZEROS, CACHE = empty(2, WIDE // 8, dtype=I32), empty(99, 16, K, dtype=torch.uint8)
# The op, its arguments as the library orders them, and the brick, FLOPs and bytes.
CUSTOM_OPS = [
    (
        "_C::cutlass_scaled_mm",
        (Y, X8, W8, ONE, ONE, None),
        "Linear",
        PRODUCT,
        IN // 2 + 2 * INT4 + 8 + OUT,
    ),
    (
        "_C::cutlass_scaled_fp4_mm",
        (Y, X4, W4, ONE, ONE, ONE),
        "Linear",
        PRODUCT,
        IN // 4 + INT4 + 12 + OUT,
    ),
    (
        "_C::marlin_gemm",
        (X, None, PACKED, None, SCALES, None, None, CACHE),
        "Linear",
        PRODUCT,
        IN + INT4 + 4 * WIDE + OUT,
    ),
    (
        "_C::machete_mm",
        (X, empty(K // 8, WIDE, dtype=I32), 7, None, SCALES),
        "Linear",
        PRODUCT,
        IN + INT4 + 4 * WIDE + OUT,
    ),
    (
        "_C::awq_gemm",
        (X, empty(K, WIDE // 8, dtype=I32), SCALES, ZEROS, 8),
        "Linear",
        PRODUCT,
        IN + INT4 + 5 * WIDE + OUT,
    ),
    (
        "_C::gptq_gemm",
        (X, empty(K // 8, WIDE, dtype=I32), ZEROS, SCALES),
        "Linear",
        PRODUCT,
        IN + INT4 + 5 * WIDE + OUT,
    ),
    (
        "sgl_kernel::fp8_scaled_mm",
        (X8, W8, ONE, ONE, BF16, empty(WIDE)),
        "Linear",
        PRODUCT + M * WIDE,
        IN // 2 + 2 * INT4 + 8 + 2 * WIDE + OUT,
    ),
    ("_C::rms_norm", (X, X, GAIN), "RmsNorm", 4 * M * K, 2 * IN + 2 * K),
    ("sgl_kernel::fused_add_rmsnorm", (X, X, GAIN), "RmsNorm", 5 * M * K, 4 * IN + 2 * K),
    ("sgl_kernel::silu_and_mul", (X, empty(M, 2 * K)), "Activation", M * K, 3 * IN),
    (
        "_C::rotary_embedding",
        (empty(M, dtype=torch.int64), X, Y, 32, empty(999, 32)),
        "RopeEmbedding",
        3 * M * (K + WIDE),
        8 * M + 64 * M + 2 * (IN + OUT),
    ),
    ("_C_cache_ops::reshape_and_cache_flash", (X, X, CACHE, CACHE), "KvCache", 0, 3 * IN),
    ("sglang::store_cache", (X, X, CACHE, CACHE), "KvCache", 0, 3 * IN),
    ("sglang::_run_activation_inplace", ("silu", empty(M, 2 * K), X), "Activation", M * K, 3 * IN),
    (
        "sglang::bf16_gemm_dispatch",
        (X, empty(WIDE, K), None),
        "Linear",
        PRODUCT,
        IN + 4 * INT4 + OUT,
    ),
    (
        "sglang::fp8_blockwise_scaled_mm",
        (Y, X8, W8, ONE, ONE),
        "Linear",
        PRODUCT,
        IN // 2 + 2 * INT4 + 8 + OUT,
    ),
    ("sgl_kernel::rmsnorm", (X, 7), "RmsNorm", None, None),
]
_TYPES = {torch.Tensor: "Tensor", type(None): "Tensor?", int: "int", torch.dtype: "ScalarType"}
_TYPES[str] = "str"


@pytest.mark.parametrize(
    ("name", "given", "brick", "flops", "moved"),
    CUSTOM_OPS,
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_servers_custom_op_costs_what_its_operands_say(
    captured, name, given, brick, flops, moved
):
    namespace, op = name.split("::")
    parameters = ", ".join(f"{_TYPES[type(each)]} a{at}" for at, each in enumerate(given))
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:
        library.define(f"{op}({parameters}) -> ()")
        library.impl(op, lambda *_: captured.machine.kernel("its_kernel"), "Meta")
        found = captured(lambda: getattr(getattr(torch.ops, namespace), op)(*given))
    assert {name: row.cost for name, row in found.items()} == {brick: (flops, moved)}


@pytest.fixture(scope="module")
def triton_sources():
    """The kernels that Inductor writes for a few layers, which it does without a GPU."""
    pytest.importorskip("triton")
    from torch._inductor import config, graph

    class Written(BaseException):
        pass

    def layers(x, residual, gain, table, indices, wide, wider):
        total = x + residual
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        gated = F.silu(wide[:, :32]) * wide[:, 32:]
        return total, normed, F.embedding(indices, table) * 2, gated, wider[:, :16].tanh()

    def stop(lowered):
        raise Written(lowered.codegen()[0].value)

    given = [*map(torch.ones, [(8, 4096), (8, 4096), (4096,), (100, 64)])]
    given += [torch.zeros(8, dtype=torch.int64), torch.ones(5, 64), torch.ones(3, 64)]
    settings = {"cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}
    with pytest.MonkeyPatch.context() as patch, config.patch(settings):
        patch.setattr(graph.GraphLowering, "compile_to_module", stop)
        patch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
        with pytest.raises(Written) as written:
            torch.compile(layers)(*given)
    torch._dynamo.reset()
    return re.findall(r"^def (triton_\w+)\((.*)\):\n((?:    .*\n)+)", str(written.value), re.M)


def test_inductors_kernels_move_their_arguments_once(triton_sources, captured, monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def launch(kernel, *_, stream):
        captured.machine.kernel(kernel.inductor_meta["kernel_name"])

    monkeypatch.setattr(CachingAutotuner, "run", launch)
    row, indices = empty(8, 4096), empty(8, dtype=torch.int64)
    launches = {
        "rsqrt": (row, row, empty(4096), row, row, 8, 4096),
        "silu": (empty(5, 64), empty(5, 32), 160),
        "embedding": (indices, empty(100, 64), empty(8, 64), 512),
        "tanh": (empty(3, 64), empty(3, 16), 48),
    }

    def call():
        for name, parameters, body in triton_sources:
            kernel = CachingAutotuner.__new__(CachingAutotuner)
            names = [each.split()[0] for each in parameters.split(",")]
            kernel.fn = SimpleNamespace(arg_names=names, src=body)
            kernel.inductor_meta = {"kernel_name": name}
            kernel.run(*next(launches[word] for word in launches if word in name), stream=0)

    found = captured(call)
    costs = {word: row.cost for word in launches for name, row in found.items() if word in name}
    assert costs == {
        "rsqrt": (None, 2 * 4096 * (4 * 8 + 1)),
        "silu": (None, 2 * 5 * (64 + 32)),
        "embedding": (None, None),  # it reads some rows of the table
        "tanh": (None, None),  # and this, some columns
    }
    assert CachingAutotuner.run is launch
