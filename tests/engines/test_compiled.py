import pytest
import torch
from tiny_models import exactly, ids, step_counts, tiny
from torch import nn

import otel_opscope as opscope


class Backend:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


@pytest.fixture
def backend():
    torch._dynamo.reset()
    return Backend()


def whole(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def stack():
    return nn.Sequential(nn.Embedding(101, 8), nn.Linear(8, 8))


@pytest.mark.parametrize("first", ["instrument", "compile", "run"])
@pytest.mark.parametrize("compile", [whole, in_place, forward])
@pytest.mark.parametrize("make", [stack, lambda: tiny(num_hidden_layers=1, use_cache=False)])
def test_a_compiled_model_compiles_once_and_its_steps_count(live, backend, make, compile, first):
    model, x = make(), ids(1, 4)
    expected = model(x)[0]
    if first == "instrument":
        opscope.instrument(model)
    compiled = compile(model, fullgraph=True, backend=backend)
    if first == "run":
        compiled(x)
    opscope.instrument(model)
    assert all(torch.equal(compiled(x)[0], expected) for _ in range(3))
    opscope.uninstrument(model)
    compiled(x)
    assert backend.graphs == 1
    assert step_counts(live.profile) == {"forward": 3}
    assert live.profile.tokens["input"] == (0 if make is stack else 12)
    assert live.profile.bricks == ()


def test_the_report_names_a_back_end_that_hides_the_bricks(live, backend):
    opscope.instrument(torch.compile(stack(), backend="eager"))(ids(1, 4))
    assert "no bricks: the model's back end (eager) is not Inductor." in live.profile.report()


def test_the_report_says_when_dynamo_has_compiled_nothing(live, backend):
    with torch._dynamo.config.patch(disable=True):
        opscope.instrument(torch.compile(stack()))(ids(1, 4))
    assert "Dynamo has left it uncompiled." in live.profile.report()


def test_the_switch_that_the_report_advises_gives_a_compiled_model_bricks(live, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    opscope.instrument(torch.compile(stack()))(ids(1, 4))
    assert live.brick("Linear").count == 1


def test_the_report_says_what_a_compiled_model_on_a_device_needs(live, backend):
    model = opscope.instrument(torch.compile(stack().to("meta"), backend=backend))
    model(ids(1, 4).to("meta"))
    assert "no bricks: the model is compiled for a GPU" in live.profile.report()


def test_the_compiled_wrapper_can_be_instrumented_itself(live, backend):
    compiled = opscope.instrument(torch.compile(stack(), fullgraph=True, backend=backend))
    compiled(ids(1, 4))
    assert [(row.model, row.count) for row in live.profile.steps] == [("Sequential", 1)]


@pytest.mark.parametrize("compile", [whole, in_place, forward])
def test_a_compiled_layer_is_one_brick_with_none_inside(live, backend, compile):
    model, x = opscope.instrument(tiny(use_cache=False)), ids(1, 4)
    expected = model(x).logits
    layers = model.model.layers
    layers[0] = compile(layers[0], fullgraph=True, backend=backend)
    opscope.reset()
    assert all(torch.equal(model(x).logits, expected) for _ in range(2))
    opscope.uninstrument(model)
    model(x)
    assert backend.graphs == 1
    assert live.brick("LlamaDecoderLayer").count == 2
    assert live.brick("QkvProjection").count == 2 * 3


def test_generation_with_a_compiled_forward_counts_its_tokens(live, backend):
    def generate(model):
        forward(model, fullgraph=True, backend=backend)
        return model.generate(ids(1, 4), cache_implementation="static", **exactly(4))

    expected, graphs = generate(tiny(num_hidden_layers=1)), backend.graphs
    torch._dynamo.reset()
    assert torch.equal(generate(opscope.instrument(tiny(num_hidden_layers=1))), expected)
    assert backend.graphs == 2 * graphs
    assert step_counts(live.profile) == {"prefill": 1, "decode": 3}
    assert live.profile.tokens == {"input": 4, "output": 4}


def test_a_model_inside_a_compiled_function_counts_only_through_a_step(live, backend):
    model = opscope.instrument(stack())
    serve = torch.compile(lambda x: model(x) + 1, fullgraph=True, backend=backend)
    serve(ids(1, 4))
    assert live.profile.steps == ()
    with opscope.step("forward"):
        serve(ids(1, 4))
    assert (backend.graphs, step_counts(live.profile)) == (1, {"forward": 1})


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
)
def test_tracing_works_and_is_not_a_step(live, convert):
    model, x = stack(), ids(1, 4)
    expected = model(x)
    assert torch.equal(convert(opscope.instrument(model), x)(x), expected)
    assert live.profile.steps == ()


def test_vmap_and_make_fx_see_no_steps_and_no_extra_ops(live):
    from torch.fx.experimental.proxy_tensor import make_fx

    model, x = stack(), ids(2, 4)
    nodes = len(make_fx(model)(x).graph.nodes)
    assert len(make_fx(opscope.instrument(model))(x).graph.nodes) == nodes
    torch.vmap(model)(x)
    assert live.profile.steps == ()


def test_a_graph_module_can_be_instrumented(live):
    opscope.instrument(torch.fx.symbolic_trace(stack()))(ids(1, 4))
    assert live.brick("Linear").flops == 4 * 8 * (2 * 8 + 1)


def test_a_compiled_helper_beside_eager_attention_compiles_once(live, backend):
    class Block(nn.Module):
        def forward(self, x):
            return self.helper(nn.functional.scaled_dot_product_attention(x, x, x))

    model, x = Block(), torch.ones(1, 1, 2, 4)
    model.helper = torch.compile(lambda x: nn.functional.silu(x), fullgraph=True, backend=backend)
    model(x)
    opscope.instrument(model)(x)
    assert backend.graphs == 1
    assert live.brick("FusedAttention").flops is None


def test_a_compiled_model_in_a_logits_processor_compiles_once(live, backend):
    judge = whole(tiny(num_hidden_layers=1, use_cache=False), fullgraph=True, backend=backend)
    judge(ids(1, 4))

    def consult(input_ids, scores):
        judge(ids(1, 4))
        return scores

    opscope.instrument(tiny()).generate(ids(1, 3), logits_processor=[consult], **exactly(2))
    assert backend.graphs == 1


def test_instrumenting_one_model_does_not_recompile_another(live, backend, no_other_models):
    class Called(nn.Linear):
        def __call__(self, x):
            return nn.Module.__call__(self, x) + super().__call__(x)

    other, x = nn.Sequential(nn.Linear(2, 2), Called(2, 2)), torch.ones(1, 2)
    other[0].register_forward_hook(lambda module, inputs, output: output + 1)
    compiled = whole(other, fullgraph=True, backend=backend)
    expected = compiled(x)
    kept = opscope.instrument(stack())
    assert torch.equal(compiled(x), expected)
    assert backend.graphs == 1
    torch._dynamo.reset()
    assert torch.equal(compiled(x), expected)
    opscope.uninstrument(kept)
    assert torch.equal(compiled(x), expected)
    assert backend.graphs == 2


def test_a_model_with_hooks_inside_a_compiled_function_compiles(live, backend):
    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)
    for module in model.modules():
        module.register_forward_hook(lambda module, inputs, output: output + 1)
    expected, serve = model(x), whole(lambda x: model(x), fullgraph=True, backend=backend)
    opscope.instrument(model)
    assert all(torch.equal(serve(x), expected) for _ in range(2))
    assert backend.graphs == 1
