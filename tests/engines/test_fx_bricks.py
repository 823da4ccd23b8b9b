import copy
import io

import pytest
import torch
from profiled import products, profile_of, regions
from tiny_models import HEAD_SIZE, HEADS, LAYERS, ids, tiny
from torch import nn
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx

import otel_opscope as opscope


@pytest.mark.parametrize("family", ["llama", "bert", "gpt2"])
def test_an_exported_model_has_the_eager_ones_bricks(family):
    model, x = tiny(family, use_cache=False), ids(1, 4)
    exported = torch.export.export(model, (x,)).module()
    expected, forward, results = exported(x)[0], type(exported).forward, []
    profile = profile_of(exported, lambda: results.append(exported(x)[0]))
    assert torch.equal(results[0], expected)
    assert type(exported).forward is forward
    assert products(profile) == products(profile_of(model, lambda: model(x)))
    flops = {row.name: row.flops for row in profile.bricks}
    pairs = 4 * 4 if family == "bert" else 1 + 2 + 3 + 4
    assert flops["FusedAttention"] == LAYERS * 4 * HEADS * HEAD_SIZE * pairs
    assert {"RmsNorm" if family == "llama" else "LayerNorm", "Activation", "Residual"} <= {*flops}
    assert not [name for name in flops if "::" in name]
    assert profile.steps[0].flops >= products(profile).total()


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.fc2(self.fc1(x).relu())


def test_a_saved_program_with_dynamic_shapes(live):
    shapes, file = ({0: torch.export.Dim.DYNAMIC},), io.BytesIO()
    torch.export.save(torch.export.export(MLP(), (torch.ones(2, 8),), dynamic_shapes=shapes), file)
    file.seek(0)
    model = opscope.instrument(torch.export.load(file).module())
    for rows in (3, 5):
        model(torch.ones(rows, 8))
    assert regions()["UpProjection", "fc1"].shape == "5x8x32"
    assert products(live.profile) == {"UpProjection": 8 * 32 * 17, "DownProjection": 8 * 8 * 65}


def test_a_graph_that_is_edited_runs_its_new_code(live):
    x = torch.ones(2, 8)
    graph = opscope.instrument(make_fx(MLP())(x))
    graph(x)
    (relu,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    relu.target = torch.ops.aten.neg.default
    graph.recompile()
    assert torch.equal(graph(x), copy.deepcopy(graph)(x))
    assert (live.brick("Activation").count, live.brick("Elementwise").count) == (1, 1)


def test_a_forward_that_wraps_the_graphs_own_still_runs(live):
    graph = make_fx(lambda x: x.relu())(torch.ones(2))
    generated = type(graph).forward
    type(graph).forward = lambda self, x: generated(self, x) + 1
    assert opscope.instrument(graph)(torch.ones(2)).tolist() == [2, 2]


def test_a_lazy_graph_never_runs_the_code_that_it_had_before_an_edit(live):
    graph = _LazyGraphModule.from_graphmodule(make_fx(lambda x: x.relu())(x := torch.ones(2)))
    graph(x)
    (relu,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    relu.target = torch.ops.aten.neg.default
    graph.recompile()
    opscope.instrument(graph)
    assert [graph(x).tolist() for _ in range(2)] == [[-1, -1]] * 2
    assert "Elementwise" in {name for name, _ in regions()}


def test_work_that_is_no_op_is_not_blamed_on_the_wrappers(live):
    class Mixed(nn.Linear):
        def forward(self, x):
            return torch.ops.aten.relu.default(x).sort()[0] @ self.weight

    opscope.instrument(torch.fx.symbolic_trace(Mixed(8, 8)))(torch.ones(2, 8))
    assert live.brick("Linear").flops == 2 * 2 * 8 * 8
    assert "GuardsAndWrappers" not in {row.name for row in live.profile.bricks}
