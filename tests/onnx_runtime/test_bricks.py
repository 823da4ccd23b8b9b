"""What nodes are called, and what they cost."""

import numpy
import pytest
from onnx_graphs import (
    FLOAT,
    WIDE,
    WIDTH,
    chain,
    graph,
    minilm,
    model,
    needs_profiler,
    node,
    onnxruntime,
    random,
    session,
    text,
    transformer,
)

import otel_opscope as opscope
from otel_opscope.engines.onnxruntime import profiler
from otel_opscope.engines.onnxruntime.model_file import ModelFile

pytestmark = needs_profiler
MS = "@com.microsoft"
SCALE, ZERO = numpy.array(0.1, "float32"), numpy.array(0, "uint8")
X, IMAGE = random(2, 3, 32), random(2, 3, 8, 8)


def timed(nodes, feed, outputs=("y",), **weights):
    stated = {
        name: (FLOAT, each.shape) if each.dtype == "float32" else each
        for name, each in feed.items()
    }
    opscope.instrument(session(model(nodes, stated, outputs, **weights))).run(None, feed)


PRODUCT, X_BYTES, Y_BYTES = 2 * 6 * 32 * 5, 6 * 32 * 4, 6 * 5 * 4
# The nodes, the feed and the weights; then the brick, its dtype, FLOPs and bytes.
CASES = {
    "a product and its bias": (
        [node("MatMul", "x,w", "p"), node("Add", "b,p")],
        {"x": X},
        {"w": random(32, 5), "b": random(5)},
        ("Linear", "float32", PRODUCT + 30, X_BYTES + 32 * 5 * 4 + 5 * 4 + Y_BYTES),
    ),
    "both sides transposed": (
        [node("Gemm", "x,w", transA=1, transB=1)],
        {"x": random(32, 6)},
        {"w": random(5, 32)},
        ("Linear", "float32", PRODUCT, X_BYTES + 32 * 5 * 4 + Y_BYTES),
    ),
    "a weight that is an input": (
        [node("MatMul", "x,w")],
        {"x": X, "w": random(32, 5)},
        {},
        ("Linear", "float32", PRODUCT, X_BYTES + 32 * 5 * 4 + Y_BYTES),
    ),
    "a vector": (
        [node("MatMul", "x,w")],
        {"x": X},
        {"w": random(32)},
        ("Linear", "float32", 2 * 6 * 32, X_BYTES + 32 * 4 + 6 * 4),
    ),
    "two results": (
        [node("MatMul", "x,z")],
        {"x": X, "z": random(2, 32, 5)},
        {},
        ("MatMul", "float32", PRODUCT, X_BYTES + 2 * 32 * 5 * 4 + Y_BYTES),
    ),
    "einsum": (
        [node("Einsum", "x,z", equation="btk,nk->btn")],
        {"x": X, "z": random(5, 32)},
        {},
        ("MatMul", "float32", PRODUCT, X_BYTES + 32 * 5 * 4 + Y_BYTES),
    ),
    "int8": (
        [node(f"DynamicQuantizeMatMul{MS}", "x,w,s,,b")],
        {"x": X},
        {"w": random(32, 5, dtype="int8"), "s": random(5), "b": random(5)},
        ("Linear", "int8", PRODUCT + 30, X_BYTES + 32 * 5 + 2 * 5 * 4 + Y_BYTES),
    ),
    "4 bits": (
        [node(f"MatMulNBits{MS}", "x,w,s", K=32, N=5, bits=4, block_size=16)],
        {"x": X},
        {"w": random(5, 2, 8, dtype="uint8"), "s": random(10)},
        ("Linear", "int4", PRODUCT, X_BYTES + 32 * 5 // 2 + 10 * 4 + Y_BYTES),
    ),
    "a convolution whose channels get padded": (
        [node("Conv", "x,w,b", "c", strides=[2, 2], pads=[1] * 4), node("Relu", "c")],
        {"x": IMAGE},
        {"w": random(5, 3, 3, 3), "b": random(5)},
        ("Conv", "float32", 160 * (2 * 27 + 1), 4 * (384 + 135 + 5 + 160)),
    ),
    "an int8 convolution": (
        [node("QLinearConv", "x,s,z,w,s,z,s,z")],
        {"x": random(2, 3, 8, 8, dtype="uint8")},
        {"w": random(5, 3, 3, 3, dtype="uint8"), "s": SCALE, "z": ZERO},
        ("Conv", "int8", 360 * 2 * 27, 384 + 135 + 360),
    ),
    "an int8 residual": (
        [node(f"QLinearAdd{MS}", "x,s,z,x,s,z,s,z")],
        {"x": random(2, 3, 8, dtype="uint8")},
        {"s": SCALE, "z": ZERO},
        ("Residual", "int8", 48, 3 * 48),
    ),
    "a transposed convolution": (
        [node("ConvTranspose", "x,w", strides=[2, 2])],
        {"x": IMAGE},
        {"w": random(3, 5, 2, 2)},
        ("Conv", "float32", 384 * 2 * 20, 4 * (384 + 60 + 2 * 5 * 16 * 16)),
    ),
    "an LSTM": (
        [node("LSTM", "x,w,r", hidden_size=16)],
        {"x": random(6, 2, 8)},
        {"w": random(1, 64, 8), "r": random(1, 64, 16)},
        ("LSTM", "float32", 36_864, 4 * (96 + 512 + 1024 + 192)),
    ),
    "a look-up": (
        [node("Gather", "w,x")],
        {"x": numpy.ones((2, 3), "int64")},
        {"w": random(100, 8)},
        ("Embedding", "float32", 0, 6 * 8 + 2 * 6 * 8 * 4),
    ),
    "attention with its projections": (
        [node(f"Attention{MS}", "x,w,b", num_heads=4)],
        {"x": X},
        {"w": random(32, 96), "b": random(96)},
        ("MultiheadAttention", "float32", 6 * 96 * 65 + 4 * 32 * 18, 2 * X_BYTES + 32 * 96 * 4),
    ),
    "attention to other keys": (
        [node(f"MultiHeadAttention{MS}", "x,z,z", num_heads=4)],
        {"x": X, "z": random(2, 7, 32)},
        {},
        ("FusedAttention", "float32", 4 * 32 * 2 * 3 * 7, 2 * X_BYTES + 2 * 14 * 32 * 4),
    ),
    "a norm in parts": (
        [
            node("Pow", "x,two", "squares"),
            node("ReduceMean", "squares", "mean", axes=[-1]),
            node("Add", "mean,two", "more"),
            node("Sqrt", "more", "root"),
            node("Reciprocal", "root", "factor"),
            node("Mul", "x,factor", "normed"),
            node("Mul", "w,normed"),
        ],
        {"x": X},
        {"two": numpy.array(2, "float32"), "w": random(32)},
        ("RmsNorm", "float32", 4 * 192, 2 * X_BYTES + 32 * 4),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_costs(live, case):
    nodes, feed, weights, (name, *expected) = CASES[case]
    timed(nodes, feed, **weights)
    found = live.brick(name)
    assert [found.count, found.dtype, found.flops, found.bytes] == [1, *expected]


def test_grouped_attention_reads_only_the_key_heads_and_keys_that_there_are(live):
    cache = random(1, 2, 64, 16)  # with room to spare
    feed = {
        "input_ids": numpy.ones((1, 1), "int64"),
        "attention_mask": numpy.ones((1, 10), "int64"),
    }
    feed |= {"past.key": cache, "past.value": cache}
    attend = node(
        f"GroupQueryAttention{MS}",
        "qkv,,,past.key,past.value,last,total",
        "y,present.key,present.value",
        num_heads=4,
        kv_num_heads=2,
    )
    lengths = {"last": numpy.array([9], "int32"), "total": numpy.array(10, "int32")}
    nodes = [node("Gather", "w,input_ids", "qkv"), attend]
    timed(nodes, feed, ("y", "present.key", "present.value"), w=random(3, 128), **lengths)
    found = live.brick("FusedAttention", step="decode")
    assert (found.flops, found.bytes) == (4 * 64 * 10, 4 * (2 * 64 + 2 * 10 * 32))


def test_a_model_with_no_names_gets_its_bricks_from_shapes(live):
    opscope.instrument(session(transformer(cached=True))).run(None, text(4, past=3))
    flops = {row.name: row.flops for row in live.profile.bricks if row.flops is not None}
    assert flops == {
        **{"Embedding": 0, "LayerNorm": 6 * WIDTH, "KvCache": 0, "Residual": WIDTH},
        **{"QkvProjection": 4 * WIDTH**2, "OutputProjection": 2 * WIDTH**2},
        **{"UpProjection": 2 * WIDTH * WIDE, "DownProjection": 2 * WIDTH * WIDE},
        **{"FusedAttention": 4 * WIDTH * 4, "Activation": WIDE},
    }


def test_the_nodes_of_a_branch_are_counted_once(live):
    branch = graph([node("MatMul", "x,w", "z")], {}, ["z"])
    nodes = [node("If", "which", then_branch=branch, else_branch=branch)]
    timed(nodes, {"x": X, "which": numpy.array([True])}, w=random(32, 5))
    assert [(row.name, row.flops) for row in live.profile.bricks] == [("Linear", PRODUCT)]


def test_weights_with_no_formula_leave_the_step_without_a_floor(live):
    nodes = [node("MatMul", "x,w", "p"), node("Einsum", "p,v,v", equation="btk,nk,nj->btj")]
    timed(nodes, {"x": X}, w=random(32, 5), v=random(5, 5))
    assert (live.brick("Linear").flops, live.profile.steps[0].flops) == (PRODUCT, None)
    assert [each.what for each in live.profile.close_up.waste if each.model == "net"] == [
        "no_formula:MatMul"
    ]


def test_bricks_lie_inside_their_step_without_overlapping(live):
    opscope.instrument(session(transformer())).run(None, text(30, 30))
    step, *bricks = live.spans()
    ends = [step.start_time, *(x for each in bricks for x in (each.start_time, each.end_time))]
    assert len(bricks) > 8
    assert ends[-1] <= step.end_time
    assert all(earlier <= later for earlier, later in zip(ends[::2], ends[1::2], strict=False))


def test_only_the_quickest_nodes_say_what_the_profiler_adds():
    """The profiler adds 4 µs, and a dispatch is 0.6. Most idle nodes also wait 2 µs for memory."""
    nodes = [("Reshape", 4.6)] * 2 + [("Reshape", 6.6)] * 6 + [("MatMul", 100)]
    events = [profiler._Event(op, 0, dur, profiler._Arguments(op)) for op, dur in nodes]
    assert profiler._profilers_ns(events) == pytest.approx(4000, abs=1)


def test_the_report_gives_roofs_that_dtypes_share_once(live):
    opscope.instrument(session(transformer())).run(None, text(3))
    (line,) = (each for each in live.profile.report().splitlines() if each.startswith("Roofs"))
    assert "float32: 100 GFLOP/s" in line


def test_a_model_in_onnx_runtimes_own_format_has_bricks(live, tmp_path):
    path = str(tmp_path / "small.ort")
    basic = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session(chain(), optimized_model_filepath=path, graph_optimization_level=basic)
    opscope.instrument(session(path)).run(None, {"x": random(3, 8)})
    assert live.brick("Linear", model="small").flops == 2 * 2 * 3 * 8 * 8


def test_a_damaged_file_is_read_as_far_as_it_can_be():
    whole, draw = transformer(), numpy.random.default_rng(0)
    assert len(ModelFile(whole).nodes) == 16
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[draw.integers(700)] = draw.integers(256)
        assert len(ModelFile(bytes(damaged)).nodes) <= 17
        assert ModelFile(whole[: draw.integers(len(whole) - 50)]).nodes == []


def as_in_torch(profile, name):
    """Each brick that has FLOPs in eager torch: its layers, and those FLOPs."""
    layers = [part for part in profile.close_up.layers if part.model == name and part.flops]
    return {(part.brick, part.name): part.flops for part in layers if part.brick != "Residual"}


@pytest.mark.parametrize("file", ["model", "model_quantized"])
def test_minilm_has_the_bricks_layers_and_flops_of_eager_torch(live, file):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    feed = text(24, 11, 17)
    feed["token_type_ids"] = 0 * feed["input_ids"]
    served = session(minilm(f"onnx/{file}.onnx"))
    expected = served.run(None, feed)[0]
    assert numpy.array_equal(opscope.instrument(served, "onnx").run(None, feed)[0], expected)
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    sizes["vocab_size"] = 9
    eager = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    with torch.no_grad():
        opscope.instrument(eager.eval(), "eager")(**{k: torch.tensor(v) for k, v in feed.items()})
    opscope.uninstrument(eager)
    ours, theirs = (as_in_torch(live.profile, name) for name in ("onnx", "eager"))
    assert ours == pytest.approx(theirs, rel=0.002)  # a fused activation takes a product's bias
    assert live.brick("UpProjection", model="onnx").dtype == ("float32", "int8")["_" in file]


@pytest.mark.filterwarnings("ignore")
def test_an_exported_llama_has_those_of_eager_torch(live, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    llama = transformers.LlamaForCausalLM(config).eval()

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.lm_head = llama.model, llama.lm_head

        def forward(self, ids, mask, key, value):
            cache = transformers.DynamicCache()
            cache.update(key, value, 0)
            return self.lm_head(self.model(ids, mask, past_key_values=cache)[0])

    feed = text(8, 8, past=5)
    feed |= {f"past_key_values.0.{each}": random(2, 2, 5, 8) for each in ("key", "value")}
    ids, mask, key, value = given = tuple(map(torch.tensor, feed.values()))
    path = tmp_path / "llama.onnx"
    with torch.no_grad():
        torch.onnx.export(Exported().eval(), given, path, input_names=list(feed), dynamo=False)
        cache = transformers.DynamicCache()
        cache.update(key, value, 0)
        opscope.instrument(llama, "eager")(ids, mask, past_key_values=cache)
    opscope.uninstrument(llama)
    opscope.instrument(session(path), "onnx").run(None, feed)
    ours, theirs = (as_in_torch(live.profile, name) for name in ("onnx", "eager"))
    assert ours == theirs
    assert live.brick("KvCache", model="onnx").bytes == live.brick("KvCache", model="eager").bytes
