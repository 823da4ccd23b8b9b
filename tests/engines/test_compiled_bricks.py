"""Bricks inside real Inductor graphs. Compiling is slow, so tests share a few small models."""

import gc
import shutil
import threading
import time
import weakref
from functools import partial

import pytest
import torch
from profiled import products, profile_of, regions
from tiny_models import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    PRODUCTS,
    WIDTH,
    exactly,
    ids,
    step_counts,
    tiny,
)
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.output_code import CompiledFxGraph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

import otel_opscope as opscope
from otel_opscope.testing import capture

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
GRAPH_CALL = CompiledFxGraph.__call__


@pytest.fixture(autouse=True, scope="module")
def _own_compilations():
    torch.set_num_threads(1)  # as each test has it, since compiled code guards on that
    torch._dynamo.reset()
    with config.patch(compile_threads=1):
        yield
    torch._dynamo.reset()


def generate(model):
    return model.generate(ids(1, 4), cache_implementation="static", **exactly(3))


@pytest.fixture(scope="module")
def llama():
    """Compiled and run before we attach."""
    model = tiny(num_hidden_layers=1)
    model.forward = torch.compile(model.forward, dynamic=False)
    with torch.no_grad():
        return model, generate(model)


def test_generation_has_the_eager_models_products_and_compiles_nothing(llama):
    (model, expected), eager = llama, tiny(num_hidden_layers=1)
    with FlopCounterMode(display=False) as counter:
        generate(eager)
    with torch.compiler.set_stance("fail_on_recompile"):
        profile = profile_of(model, lambda: assert_equal(generate(model), expected))
    assert step_counts(profile) == {"prefill": 1, "decode": 2}
    assert products(profile) == products(profile_of(eager, lambda: generate(eager)))
    assert products(profile).total() == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert CompiledFxGraph.__call__ is GRAPH_CALL


def assert_equal(found, expected):
    assert torch.equal(found, expected)


def test_fused_kernels_are_named_by_what_they_do(llama):
    model = llama[0]
    decoding = [
        row for row in profile_of(model, lambda: generate(model)).bricks if row.step == "decode"
    ]
    calls = {row.name: row.count // 2 for row in decoding}
    assert calls.items() >= {"RmsNorm": 3, "Activation": 1, "FusedAttention": 1}.items()
    assert calls.keys() - PRODUCTS <= {
        *("RmsNorm", "Activation", "FusedAttention", "RopeEmbedding", "KvCache", "AttentionGlue"),
        *("Residual", "TensorGlue", "GuardsAndWrappers", "Sampling"),
    }
    assert {row.name for row in decoding if row.bytes is None} == {"GuardsAndWrappers"}


def test_costs_follow_the_mask_and_leave_out_the_rest_of_a_table(live, llama):
    generate(opscope.instrument(llama[0]))
    found = regions()
    opscope.uninstrument(llama[0])
    # The cache has room for 6 keys. The two decodes see 5 and 6.
    assert live.brick("FusedAttention", step="decode").flops == 4 * HEADS * HEAD_SIZE * (5 + 6)
    # Gate and up are read, and one is written over.
    assert found["Activation", None].bytes == 3 * WIDTH * 4
    # The id, one row of the embedding, the weight, the result and the mean square.
    assert found["RmsNorm", "model.layers.0.input_layernorm"].bytes == 8 + 3 * HIDDEN * 4 + 4
    assert found["QkvProjection", "model.layers.0.self_attn.q_proj"].shape == "1x64x64"


def test_another_thread_runs_the_graph_untimed_meanwhile(live):
    inside, done = threading.Event(), threading.Event()

    @torch.library.custom_op("tests::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        if is_armed and threading.current_thread() is threading.main_thread():
            inside.set()
            assert done.wait(30)
        return x.clone()

    wait.register_fake(torch.empty_like)

    class Waiting(nn.Linear):
        def forward(self, x):
            return wait(super().forward(x))

    def meanwhile():
        inside.wait(30)
        with torch.no_grad():
            results.append(model.forward(x))
        done.set()

    model, x, results, is_armed = Waiting(8, 8), torch.ones(2, 8), [], False
    model.forward = torch.compile(model.forward)
    expected, is_armed = model(x), True
    (other := threading.Thread(target=meanwhile)).start()
    results.append(opscope.instrument(model)(x))
    other.join()
    assert [torch.equal(each, expected) for each in results] == [True, True]
    assert live.brick("tests::wait").count == live.brick("Linear").count == 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.down(self.up(x).relu())


def block_flops(rows):
    return {"UpProjection": rows * 32 * 17, "DownProjection": rows * 8 * 65}


def test_dynamic_shapes_are_costed_for_each_size(live):
    model = opscope.instrument(torch.compile(Block(), dynamic=True))
    for rows in (3, 5, 3):
        model(torch.ones(rows, 8))
    assert products(live.profile) == block_flops(11)
    assert live.brick("Activation").bytes == 2 * 11 * 32 * 4
    assert live.brick("Compilation").count == 1


def test_regions_that_share_a_graph_have_their_own_layers(live):
    model, x = nn.Sequential(Block(), Block(), nn.LayerNorm(8)), torch.ones(3, 8)
    for block in model[:2]:
        block.compile(dynamic=True)
    expected = model(x)
    opscope.instrument(model)
    for _ in range(2):
        assert_equal(model(x), expected)
        paths = {path for name, path in regions() if name in PRODUCTS | {"LayerNorm"}}
        assert paths == {"0.up", "0.down", "1.up", "1.down", "2"}
    assert products(live.profile) == block_flops(2 * 2 * 3)
    assert "Block" not in {row.name for row in live.profile.bricks}


def test_a_graph_from_the_cache_has_bricks_and_the_key_that_it_has_without_us(live):
    torch.compile(Block(), dynamic=True)(torch.ones(3, 8))
    torch._dynamo.reset_code(Block.forward.__code__)
    counters.clear()
    opscope.instrument(torch.compile(Block(), dynamic=True))(torch.ones(3, 8))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert counters["inductor"]["fxgraph_cache_miss"] == 0
    assert products(live.profile) == block_flops(3)


def test_a_compiled_model_is_freed(live):
    model = opscope.instrument(Block())
    torch.compile(model, dynamic=True)(torch.ones(3, 8))
    weight = weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert live.brick("UpProjection").count == 1
    assert weight() is None


def test_a_step_that_compiles_never_stands_for_others():
    class Late(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    with capture(trace_every=2) as seen:
        model = opscope.instrument(torch.compile(Late(8, 8), dynamic=False))
        for rows in (2, 2, 2, 4):  # the last would count twice
            model(torch.ones(rows, 8))
    assert seen.brick("Compilation").count == 1
    assert [(row.count, row.detailed) for row in seen.profile.steps] == [(4, 2)]


def test_python_at_a_graph_break_is_not_blamed_on_the_guards(live):
    pause = torch.compiler.disable(lambda: time.sleep(0.05))

    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            pause()
            return x

    model = torch.compile(Broken(8, 8))
    model(torch.ones(2, 8))
    opscope.instrument(model)(torch.ones(2, 8))
    assert live.brick("GraphBreaks").total_ns >= 0.05e9
    assert live.brick("Linear").flops == 2 * 8 * 17
    assert "TORCH_LOGS=graph_breaks" in live.profile.report()


def test_an_error_inside_a_graph_reaches_the_caller(live):
    @torch.library.custom_op("tests::check", mutates_args=())
    def check(x: torch.Tensor) -> torch.Tensor:
        if x.isnan().any():
            raise ValueError("not a number")
        return x.clone()

    check.register_fake(torch.empty_like)

    class Checked(nn.Linear):
        def forward(self, x):
            return super().forward(check(x))

    model = opscope.instrument(torch.compile(Checked(8, 8)))
    with pytest.raises(ValueError, match="not a number"):
        model(torch.full((2, 8), torch.nan))
    assert CompiledFxGraph.__call__ is GRAPH_CALL
    model(torch.ones(2, 8))
    assert live.brick("Linear").flops == 2 * 8 * 17


def test_weights_can_still_be_swapped_and_keep_their_names(live):
    model, x = Block(), torch.ones(3, 8)
    compiled = opscope.instrument(torch.compile(model, dynamic=True))
    compiled(x)
    # As `load_state_dict` and `to` do for subclasses of tensors.
    torch.utils.swap_tensors(model.up.weight, nn.Parameter(torch.ones(32, 8)))
    model.down.weight = nn.Parameter(torch.ones(8, 32))
    compiled(x)
    assert {("UpProjection", "up"), ("DownProjection", "down")} <= regions().keys()


def test_a_custom_op_may_have_any_name(live):
    op = torch.library.custom_op(
        "tests::func", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)

    class Custom(nn.Module):
        def forward(self, x):
            return op(x)

    assert opscope.instrument(torch.compile(Custom()))(torch.ones(2)).tolist() == [2, 2]
    assert live.brick("tests::func").count == 1


def test_a_graph_that_reads_its_sizes_from_its_tensors_is_costed_for_each(live):
    trace = make_fx(lambda x, weight: (x @ weight,), tracing_mode="symbolic")
    graph = trace(torch.ones(4, 16), torch.ones(16, 16))
    given = [each.meta["val"] for each in graph.graph.find_nodes(op="placeholder")]
    product = torch._inductor.compile(graph, given)

    class Direct(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(16, 16))

        def forward(self, x):
            return product(x, self.weight)[0]

    model = opscope.instrument(Direct())
    for rows in (4, 40):
        model(torch.ones(rows, 16))
    assert products(live.profile).total() == 2 * 44 * 16 * 16


def test_regions_are_told_apart_by_a_subclass_of_parameter_too(live):
    class Loaded(nn.Parameter):
        pass

    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = Loaded(torch.ones(16, 16))

        def forward(self, x):
            return x @ self.weight

    model = nn.Sequential(Product(), Product())
    for each in model:
        each.compile()
    opscope.instrument(model)(torch.ones(4, 16))
    assert {path for name, path in regions() if name == "Linear"} == {"0", "1"}


def test_a_layer_that_calls_a_compiled_function_is_costed_once(live):
    product = torch.compile(lambda x, weight: x @ weight.T)

    class Fast(nn.Linear):
        def forward(self, x):
            return product(x, self.weight)

    opscope.instrument(nn.Sequential(Fast(16, 16, bias=False)))(torch.ones(4, 16))
    assert (live.brick("Linear").count, live.brick("Linear").flops) == (1, 2 * 4 * 16 * 16)


@pytest.mark.parametrize("compiled", ["layer", "layer, not by Inductor", "function"])
def test_a_step_that_compiles_a_region_never_stands_for_others(compiled):
    class Region(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    torch._dynamo.reset_code(Region.forward.__code__)
    model = nn.Sequential(nn.LayerNorm(8), Region(8, 8))
    if compiled == "function":
        model[1].forward = partial(torch.compile(Region.forward, dynamic=False), model[1])
    else:
        model[1].compile(dynamic=False, backend="inductor" if compiled == "layer" else "eager")
    with capture(trace_every=2) as seen:
        opscope.instrument(model)
        for rows in (2, 2, 2, 4, 4, 4):  # steps 1 and 2 count once, and 4 and 6 would count twice
            model(torch.ones(rows, 8))
    assert [(row.count, row.detailed, row.represented) for row in seen.profile.steps] == [(6, 3, 4)]
    assert seen.brick("LayerNorm").count == 4
    if compiled == "layer":
        assert seen.brick("Compilation").count == 1
        assert "Region" not in {row.name for row in seen.profile.bricks}


def test_the_users_own_bricks_count_in_a_step_that_compiled():
    model = torch.compile(nn.Sequential(nn.Linear(8, 8)), dynamic=False, backend="eager")
    model = nn.Sequential(nn.LayerNorm(8), model)
    with capture(trace_every=2) as seen:
        opscope.instrument(model)
        for rows in (2, 2, 2, 4):
            with opscope.step("forward"):
                with opscope.brick("Mine"):
                    x = torch.ones(rows, 8)
                model(x)
    assert (seen.brick("Mine").count, seen.brick("LayerNorm").count) == (4, 2)


def test_a_product_of_two_results_is_no_layer_as_in_eager_code():
    class Scores(nn.Module):
        def __init__(self):
            super().__init__()
            self.project = nn.Linear(16, 16, bias=False)

        def forward(self, x):
            return self.project(x) @ x.T

    x = torch.ones(4, 16)
    for model in (Scores(), torch.compile(Scores())):
        flops = {row.name: row.flops for row in profile_of(model, partial(model, x)).bricks}
        assert (flops["Linear"], flops["MatMul"]) == (2 * 4 * 16 * 16, 2 * 4 * 16 * 4)


TEMPLATES = {"max_autotune": True, "max_autotune_gemm_backends": "CPP"}


@pytest.mark.parametrize(
    ("dtype", "settings"), [(torch.float32, {}), (torch.bfloat16, {}), (torch.float32, TEMPLATES)]
)
def test_frozen_weights_keep_their_bricks(live, dtype, settings):
    class GatedMLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(16, 32, False), nn.Linear(16, 32, False)
            self.down = nn.Linear(32, 16, False)

        def forward(self, x):
            return self.down(self.gate(x) * self.up(x))

    model, x = GatedMLP().to(dtype).eval(), torch.ones(4, 16, dtype=dtype)
    with config.patch(freezing=True, **settings):
        opscope.instrument(torch.compile(model))(x)
    found, each = products(live.profile), 2 * 4 * 16 * 32
    assert found.pop("DownProjection") == each
    assert found in ({"GateUpProjection": 2 * each}, {"GateProjection": each, "UpProjection": each})


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16, False) for _ in range(4))
        self.attend = attend

    def forward(self, x, cached=None):
        key, value = cached or (self.k(x), self.v(x))
        return self.o(self.attend(self.q(x), key, value))


def written_out(query, key, value):
    return ((query @ key.mT).softmax(-1) * 2) @ value


@pytest.mark.parametrize("attend", [nn.functional.scaled_dot_product_attention, written_out])
def test_frozen_weights_keep_their_bricks_when_some_layers_do_not_run(live, attend):
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.cross, self.own = (Attention(attend) for _ in range(3))

        def forward(self, x, cached):
            return self.own(self.cross(x, cached))

    x, key, value = torch.rand(3, 1, 2, 2, 16)
    with config.patch(freezing=True), torch.autocast("cpu"):  # which copies every weight
        opscope.instrument(torch.compile(Decoder().eval(), dynamic=False))(x, (key, value))
    each = 2 * 4 * 16 * 16
    assert products(live.profile) == {"QkvProjection": 4 * each, "OutputProjection": 2 * each}
    ran = [(x.name, x.module) for x in opscope.take_step().regions if x.name in PRODUCTS]
    assert ran[:2] == [("QkvProjection", None), ("OutputProjection", None)]


def test_a_frozen_weight_that_follows_no_attention_is_no_output_projection(live):
    model = Attention(lambda query, key, value: query + key * value).eval()
    with config.patch(freezing=True), torch.autocast("cpu"):
        opscope.instrument(torch.compile(model, dynamic=False))(torch.ones(4, 16))
    each = 2 * 4 * 16 * 16
    assert products(live.profile) == {"QkvProjection": 3 * each, "Linear": each}


def test_flex_attention_is_a_brick_with_no_cost_and_its_step_has_no_floor(live):
    model = torch.compile(Attention(flex_attention), dynamic=False)
    expected = model(x := torch.rand(1, 2, 8, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_equal(opscope.instrument(model)(x), expected)
    assert (live.brick("FusedAttention").count, live.brick("FusedAttention").flops) == (1, None)
    assert products(live.profile).total() == 4 * 2 * 16 * 16 * 16
    assert (live.profile.steps[0].flops, live.profile.steps[0].floor_ns) == (None, None)


def test_the_work_of_an_aotinductor_package_is_not_left_out_or_blamed_on_an_op(live, tmp_path):
    exported = torch.export.export(nn.Linear(8, 8), (x := torch.ones(2, 8),))
    path = torch._inductor.aoti_compile_and_package(exported, package_path=f"{tmp_path}/a.pt2")

    class Packaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.package, self.head = torch._inductor.aoti_load_package(path), nn.Linear(8, 4)

        def forward(self, x):
            return self.head(self.package(x) + x)

    model = nn.Sequential(Packaged())
    expected = model(x)
    assert_equal(opscope.instrument(model)(x), expected)
    assert {row.name for row in live.profile.bricks} == {"Packaged", "Linear", "Unattributed"}
    assert (live.profile.steps[0].flops, live.profile.steps[0].floor_ns) == (None, None)
    assert "Packaged" in live.profile.report().splitlines()[0]


@pytest.mark.parametrize("freezing", [False, True])
def test_a_convolution_gives_its_steps_a_floor(live, freezing):
    class Filter(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 8, 3, bias=False)

        def forward(self, x):
            return self.conv(x)

    model = Filter().eval().to(memory_format=torch.channels_last)
    images = torch.ones(2, 4, 6, 6).to(memory_format=torch.channels_last)
    with config.patch(freezing=freezing):
        opscope.instrument(torch.compile(model))(images)
    assert live.brick("Conv").flops == live.profile.steps[0].flops == 2 * (2 * 8 * 4 * 4) * (4 * 9)
    assert live.profile.steps[0].floor_ns


def test_cpp_wrapper_keeps_steps_and_a_floor_and_the_report_says_why(live):
    model = nn.Sequential(nn.Linear(8, 8))
    compiled = opscope.instrument(torch.compile(model, options={"cpp_wrapper": True}))
    for _ in range(3):
        compiled(torch.ones(2, 8))
    (steps,) = live.profile.steps
    assert (steps.count, steps.detailed, steps.flops) == (3, 0, 3 * 2 * 8 * 17)
    assert live.profile.bricks == ()
    assert "There are no bricks: the model is compiled with cpp_wrapper" in live.profile.report()
