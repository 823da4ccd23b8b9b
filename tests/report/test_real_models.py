"""Verdicts and advice on torch models. The clock is a fake one, which chosen layers move on."""

import re

import pytest
import torch
from tiny_models import exactly, ids, tiny

import otel_opscope as opscope
from otel_opscope.report.advice import advise
from otel_opscope.report.losses import sections


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def taking(seconds, clock, model, class_name):
    for module in model.modules():
        if type(module).__name__.endswith(class_name):
            module.register_forward_pre_hook(lambda *_: clock.advance(seconds))
    return opscope.instrument(model)


def verdict():
    return opscope.snapshot().report().splitlines()[0]


def topics(kind):
    profile = opscope.snapshot()
    (section,) = (each for each in sections(profile) if each.kind == kind)
    return {each.topic for each in advise(profile, section)}


def test_a_slow_logits_processor_is_named_and_what_is_allowed_does_not_move(seen):
    def slow(_, scores):
        seen.clock.advance(0.006)
        return scores

    model, verdicts = taking(0.001, seen.clock, tiny(), "RMSNorm"), []  # five of them
    for processors in ([], [slow]):
        opscope.reset()
        model.generate(ids(1, 5), **exactly(4), logits_processor=processors)
        verdicts.append(verdict())
    quick, slowed = (re.search(r"allows ([\d,.]+) tok/s", each)[1] for each in verdicts)
    assert quick == slowed
    assert "biggest loss: RmsNorm" in verdicts[0]
    assert verdicts[1].endswith("biggest loss: Sampling, 6.00 ms a token (54.5%)")


def test_a_recommenders_lookup_is_named(seen):
    layers = torch.nn.EmbeddingBag(1000, 16), torch.nn.Linear(16, 4), torch.nn.ReLU()
    model = taking(0.031, seen.clock, torch.nn.Sequential(*layers), "Linear")
    taking(0.069, seen.clock, model, "EmbeddingBag")(ids(8, 20))
    assert ": 80.0 items/s; " in verdict()
    assert re.search(r"biggest loss: Embedding\w*, (at most )?69.0 ms a step \(69.0%\)", verdict())


def test_a_compiled_model_says_why_it_has_no_bricks(seen):
    torch.compiler.reset()  # which forgets the back ends that other tests have used
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU())
    opscope.instrument(torch.compile(model, backend="eager"))(torch.ones(2, 16))
    (why,) = (x for x in opscope.snapshot().report().splitlines() if "There are no bricks" in x)
    assert "eager" in why
    assert why.endswith("is not Inductor.")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("beams", "is_int8", "expected"),
    [
        (1, False, {"batch", "quantise"}),
        (5, False, {"beam_search", "quantise"}),
        (1, True, {"batch"}),
    ],
)
def test_advice_asks_for_nothing_that_is_done(seen, beams, is_int8, expected):
    model = tiny()
    if is_int8:
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    taking(2e-6, seen.clock, model, "Linear").generate(ids(1, 5), **exactly(4), num_beams=beams)
    assert topics("decode") == expected


def test_padding_is_noticed(seen):
    mask = (torch.arange(20) >= torch.tensor([[0], [16], [16], [16]])).long()
    model = taking(0.001, seen.clock, tiny(), "Linear")
    model.generate(ids(4, 20), attention_mask=mask, **exactly(1))
    assert "60% of the positions that the model computes are padding" in opscope.snapshot().report()
