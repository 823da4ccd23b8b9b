"""The plugin's entry, where there is no vLLM. tests/vllm has the real one."""

import os
import subprocess
import sys

import pytest

from otel_opscope.engines.vllm import is_known

PRELUDE = """
import sys, threading, types

def module(name, **contents):
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(contents)

class EngineCore:
    def add_request(self, request, request_wave=0):
        return request, request_wave

plain = EngineCore.add_request
module("vllm", __version__=sys.argv[1])
module("vllm.v1.engine.core", EngineCore=EngineCore)
from otel_opscope.runtime.attach.vllm_plugin import register
"""


def run(program, version="0.35.0", **environment):
    command = [sys.executable, "-c", PRELUDE + program, version]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr


@pytest.mark.parametrize("environment", [{}, {"OPSCOPE_ATTACH": "1", "OPSCOPE_ENABLED": "off"}])
def test_it_is_inert_unless_asked_for(environment):
    program = """
finders = list(sys.meta_path)
register()
print(EngineCore.add_request is plain, sys.meta_path == finders, "torch" in sys.modules)
print(threading.active_count())
"""
    assert run(program, **environment) == (["True", "True", "False", "1"], "")


def test_a_newer_release_is_attached_to_without_a_word():
    program = "register(); print(EngineCore.add_request.__wrapped__ is plain)"
    assert run(program, "0.99.0", OPSCOPE_ATTACH="1") == (["True"], "")


@pytest.mark.parametrize("has_engine", [False, True])
def test_modules_that_have_moved_are_named_and_counted(tmp_path, has_engine):
    (tmp_path / "v1/engine").mkdir(parents=True)
    for name in ("async_llm", "output_processor", *["core"] * has_engine):
        (tmp_path / f"v1/engine/{name}.py").touch()
    program = f"""
from otel_opscope.core.ledger import ledger
from otel_opscope.runtime.attach import activation
module("vllm", __path__=[{str(tmp_path)!r}])
register()
register()
print(EngineCore.add_request is plain, "torch" in activation._installed)
print(*sorted(what for what, reason in ledger.dropped if reason == "unsupported"))
"""
    printed, warned = run(program, "0.99.0", OPSCOPE_ATTACH="1")
    # With neither an engine nor a worker, the model is left to plain instrumentation.
    assert printed == (
        ["False", "False", "bricks"] if has_engine else ["True", "True", "bricks", "requests"]
    )
    assert len(warned.splitlines()) == 2 - has_engine
    assert "vLLM 0.99.0: opscope leaves out `bricks`, since it has no module" in warned


def test_an_engine_that_is_not_what_we_expect_runs_on():
    program = """
module("vllm.v1.worker.worker_base")
register()
register()
print(EngineCore.add_request.__wrapped__ is plain, *EngineCore().add_request("a", request_wave=2))
"""
    printed, warned = run(program, OPSCOPE_ATTACH="1")
    assert printed == ["True", "a", "2"]
    assert "the host runs on" in warned


@pytest.mark.parametrize(
    ("version", "known"),
    [
        ("0.35.0", True),
        ("0.35.1rc1+cu129", True),
        ("0.350.0", False),
        ("0.3", False),
        ("dev", False),
    ],
)
def test_only_the_releases_that_we_have_read_are_known(version, known):
    assert is_known(version) is known
