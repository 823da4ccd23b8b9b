"""Checks that `opscope run` can reach the llama.cpp in a program, by running its `--version`."""

import mmap
import os
import shutil
import socket
import subprocess

from otel_opscope.cli.doctor.checks import REINSTALL, Finding
from otel_opscope.cli.run.preloading import prepare_preload, why_not_preloaded
from otel_opscope.engines.llama_cpp import ring

_SECONDS = 60
_SHARED = "use a build with shared libraries: conda-forge's, or cmake -DBUILD_SHARED_LIBS=ON"
_CHILDREN = "Programs that it starts are reached, if it passes its environment on to them"


def command_finding(program: str) -> Finding:
    if (path := shutil.which(program)) is None:
        return Finding("FAIL", program, "no such program can be run", "correct its name, or PATH")
    subject = f"llama.cpp in {path}"
    try:
        libraries, holds_llama = _look_inside(path)
        if "libllama" in libraries:
            return _trial(path, subject)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Finding("note", path, f"it could not be examined: {error}")
    if holds_llama and "ollama" not in os.path.basename(path):
        return Finding("FAIL", subject, "it is linked statically, so it cannot be reached", _SHARED)
    return Finding("note", path, f"it does not link llama.cpp itself. {_CHILDREN}")


def _look_inside(path: str) -> tuple[str, bool]:
    """What `ldd` lists for a program, and whether llama.cpp is linked into the program itself."""
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            return "", False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            holds_llama = content.find(b"llama_model_loader") >= 0
    listed = subprocess.run(["ldd", path], capture_output=True, timeout=_SECONDS)
    return os.fsdecode(listed.stdout), holds_llama


def _trial(path: str, subject: str) -> Finding:
    if (preload := prepare_preload()) is None:
        return Finding("FAIL", subject, why_not_preloaded() or "no socket can be made", REINSTALL)
    with preload.listener as listener:
        tried = subprocess.run(
            [path, "--version"],
            env={**os.environ, **preload.variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
        listener.setblocking(False)
        try:
            with listener.accept()[0] as connection:
                (descriptor,) = socket.recv_fds(connection, 1, 1)[1]
        except (OSError, ValueError):
            said = os.fsdecode(tried.stderr).strip().partition("\n")[0][:200]
            fix = "see that it starts, and that it is not set-uid and has no file capabilities"
            return Finding("FAIL", subject, f"our library was not loaded; it said: {said}", fix)
    problems = ring.problem_texts(ring.Ring(descriptor).problems)
    os.close(descriptor)
    if problems:
        return Finding("FAIL", subject, problems[0], "use a release that docs/support.md lists")
    return Finding("ok", subject, "it can be reached, and its batches are as we know them")
