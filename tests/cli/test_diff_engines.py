"""`opscope diff` between runs of one model on different engines."""

import json
from dataclasses import replace

import pytest
from commands import run

import otel_opscope as opscope
from otel_opscope.testing import FakeClock, capture

MS = 1e-3
EAGER = {"Gate": 2, "Up": 2, "Activation": 1, "RmsNorm": 2, "Residual": 1, "FusedAttention": 2}
FUSED = {"GateUpProjection": 3, "Activation": 0.5, "RmsNorm": 1, "FusedAttention": 2}


@pytest.fixture
def saved(tmp_path):
    def save(bricks, kind="decode", compiling=(), ours_ms=0, **marks):
        """Ten steps of one token. The first few also compile, for so many milliseconds each."""
        with capture(clock=FakeClock()) as seen:
            for at in range(10):
                with opscope.step(kind, model="m") as step:
                    more = {"Compilation": compiling[at]} if at < len(compiling) else {}
                    for name, ms in {**more, **bricks}.items():
                        with opscope.brick(name):
                            seen.clock.advance(ms * MS)
                    seen.clock.advance(ours_ms * MS)
                    step.add_tokens(output=1)
        (steps,), path = seen.profile.steps, tmp_path / f"{len([*tmp_path.iterdir()])}.json"
        steps = replace(steps, detailing_ns=10 * ours_ms * 10**6, **{"engine": "torch", **marks})
        replace(seen.profile, steps=(steps,)).save(path)
        return path

    return save


def diff(before, after):
    return json.loads(run("diff", before, after, "--format", "json").out)


def changes_ms(rows):
    return {row["name"]: pytest.approx(row["change_seconds"] / MS, abs=1e-6) for row in rows}


def test_fused_bricks_and_categories_are_lined_up(saved):
    found = diff(saved(EAGER), saved(FUSED, compiled=True))
    assert changes_ms(found["categories"]) == {"FFN": -1.5, "Norm": -1, "Other": -1, "Attention": 0}
    assert changes_ms(found["bricks"]) == {
        **{"GateUpProjection": -1, "Activation": -0.5, "RmsNorm": -1},
        **{"Residual": -1, "FusedAttention": 0},
    }
    assert "biggest fall: FFN, -1.50 ms" in found["summary"]
    assert "engine: torch before, torch.compile after" in found["differences"]
    assert any(note.startswith("Only before: Residual.") for note in found["notes"])


@pytest.mark.parametrize("form", ["text", "html"])
def test_only_a_diff_across_engines_shows_categories(saved, form):
    eager = saved(EAGER)
    assert "FFN" in run("diff", eager, saved(FUSED, engine="ONNX Runtime"), "--format", form).out
    assert "FFN" not in run("diff", eager, saved(FUSED), "--format", form).out


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_compiling_is_left_out_however_many_steps_compiled(saved, kind):
    found = diff(saved(EAGER, kind), saved(FUSED, kind, (9000, 3000), compiled=True))
    assert found["after_seconds"] == pytest.approx(6.5 * MS)
    assert "Compilation" not in changes_ms(found["bricks"])
    assert "0 ns before, 12.0 s after" in found["notes"][0]


def test_what_detailing_costs_each_engine_is_left_out(saved):
    found = diff(saved(EAGER, ours_ms=1), saved(EAGER, ours_ms=8, engine="ONNX Runtime"))
    assert [found["before_seconds"], found["after_seconds"]] == pytest.approx([10 * MS] * 2)


def test_no_brick_is_blamed_for_another_engines_pace(saved):
    slower = {**EAGER, "RmsNorm": 9}
    assert diff(saved(EAGER), saved(slower))["cause"]["name"] == "RmsNorm"
    cause = diff(saved(EAGER), saved(slower, engine="ONNX Runtime"))["cause"]
    assert cause["name"] is None
    assert "on another engine (torch before, ONNX Runtime after)" in cause["evidence"]
