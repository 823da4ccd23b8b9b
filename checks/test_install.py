"""Installs the working tree each way into a clean environment elsewhere, and uses it. Needs uv."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("user_script.py")
WAYS = ("wheel", "sdist", "git")
WARNING = "using its slower Python recorder"


def run(*command, cwd, **variables):
    ours = ("OPSCOPE_", "OTEL_", "PYTHONPATH", "MYPYPATH", "GIT_DIR", "GIT_INDEX", "GIT_WORK")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=clean | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """What a clone would hold if everything were committed, so nothing that was built here."""
    folder = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0")
    run("git", *author, "commit", "--message", "Everything", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    built = tmp_path_factory.mktemp("built")
    run(find_uv_bin(), "build", "--out-dir", built, cwd=clone)  # the wheel is made from the sdist
    (wheel,), (sdist,) = built.glob("*.whl"), built.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": clone}


def install(folder, source, extra="", **variables):
    """Returns the new environment's programs."""
    url = f"git+{source.as_uri()}" if source.is_dir() else source.as_uri()
    run(find_uv_bin(), "venv", "--python", sys.executable, "env", cwd=folder)
    wanted = f"otel-opscope{extra} @ {url}"
    run(find_uv_bin(), "pip", "install", "--python", "env", wanted, cwd=folder, **variables)
    return folder / "env" / "bin"


def use_timers(folder, programs):
    """Returns the recorder's name, and what was said on standard error."""
    done = run(programs / "python", shutil.copy(SCRIPT, folder), "saved.json", cwd=folder)
    report = run(programs / "opscope", "report", "saved.json", "--format", "json", cwd=folder)
    flops = {row["name"]: row["flops"] for row in json.loads(report.stdout)["bricks"]}
    assert flops == {"Scale": 3 * 100, "Sum": 3 * 2}
    return re.search(r'opscope_info\{.*recorder="(\w+)"', done.stdout)[1], done.stderr


@pytest.mark.parametrize("way", WAYS)
def test_it_installs_with_the_c_recorder_and_without_torch(way, sources, tmp_path):
    programs = install(tmp_path, sources[way])
    assert use_timers(tmp_path, programs) == ("native", "")
    # No share of the cores is asked for, since the machine that checks may be busy.
    kernel = ("-m", "otel_opscope.ops.peak_kernel", "1", str(8 << 20), "0", "60")
    threads, flops, moved = run(programs / "python", *kernel, cwd=tmp_path).stdout.split()
    assert (threads, float(flops) > 0, float(moved) > 0) == ("1", True, True)
    assert list(tmp_path.glob("env/lib/*/site-packages/torch")) == []
    command = (programs / "opscope", "run", "--port", "0", "cat", "/proc/self/maps")
    assert (
        "llama_cpp/native/_hooks" in run(*command, cwd=tmp_path, OPSCOPE_MEASURE_PEAKS="off").stdout
    )


def test_with_no_compiler_it_installs_on_the_python_recorder_and_says_so(sources, tmp_path):
    unseen = Path(shutil.copy(sources["sdist"], tmp_path))  # or uv would reuse its earlier build
    programs = install(tmp_path, unseen, CC=str(tmp_path / "no-cc"))
    recorder, said = use_timers(tmp_path, programs)
    assert recorder == "python"
    assert [WARNING in line for line in said.splitlines()] == [True]
    command = (programs / "opscope", "run", "--port", "0", "echo", "ran")
    launched = run(*command, cwd=tmp_path, OPSCOPE_PEAKS_FILE=str(tmp_path / "peaks.json"))
    assert (launched.stdout, "kernel was not built" in launched.stderr) == ("ran\n", True)
    doctor = run(programs / "opscope", "doctor", cwd=tmp_path, OPSCOPE_PORT="0")
    assert "llama.cpp cannot be timed, as our library for it was not built" in doctor.stdout


def test_the_wheel_holds_every_file_of_the_package(sources, clone):
    tracked = run("git", "ls-files", cwd=clone / "src").stdout.splitlines()
    needed = {name for name in tracked if not name.endswith((".c", ".h"))}
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        assert needed - set(wheel.namelist()) == set()


def test_a_users_script_passes_strict_type_checking(sources, tmp_path):
    python = install(tmp_path, sources["wheel"]) / "python"
    options = ("--strict", "--python-executable", python, shutil.copy(SCRIPT, tmp_path))
    assert "no issues" in run(sys.executable, "-m", "mypy", *options, cwd=tmp_path).stdout


@pytest.mark.parametrize("way", WAYS)
def test_the_demo_runs(way, sources, tmp_path):
    programs = install(tmp_path, sources[way], "[demo]")
    peaks = {"OPSCOPE_PEAK_FLOPS_PER_SECOND": "1e12", "OPSCOPE_PEAK_BYTES_PER_SECOND": "1e11"}
    done = run(programs / "opscope", "demo", cwd=tmp_path, **peaks)
    assert re.search(r"decode: [\d.]+ tok/s; the hardware allows", done.stdout)
    assert re.search(r"LmHead .* 56\.6 M", done.stdout)  # 2 x 576 x 49,152 FLOPs a token
    shutil.rmtree(programs.parent)  # gigabytes, which pytest would keep
