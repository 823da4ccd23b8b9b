"""Turns on ONNX Runtime's profiler for one run, which its Python package has no switch for.

The package ships the C library of the same build, whose function works on the object inside a
Python `RunOptions`. A wrong guess at where that object is would crash, so on a release that we have
not tested, this file is first run as a program. It therefore imports nothing of ours.
"""

import ctypes
import functools
import glob
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

OLDEST, NEWEST_TESTED = (1, 25), (1, 32)
_TESTED_ON = ("linux", "x86_64")
_TRIAL_SECONDS = 20
# Places in the C API's table of functions, which is only ever appended to.
_API_VERSION, _GET_RUN_TAG, _ENABLE_PROFILING = 25, 45, 415
_TAG = "opscope"
_POINTER = ctypes.c_void_p
# An ONNX file whose one node is y = Neg(x), on one float.
TINY_MODEL = bytes.fromhex(
    "08073a320a0b0a017812017922034e65671201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a0208014202100d"
)


@functools.cache
def why_unusable() -> str:
    """Why this release cannot profile a run, or "". A first call may wait for a child's trial."""
    version = sys.modules["onnxruntime"].__version__
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < OLDEST:
        return f"ONNX Runtime {version} cannot time a single run. Use 1.25 or later"
    is_tested = release <= NEWEST_TESTED and (sys.platform, platform.machine()) == _TESTED_ON
    with suppress(OSError, LookupError, AttributeError, subprocess.SubprocessError):
        if (is_tested or _passes_in_a_child()) and profiling_to(os.devnull):
            return ""
    return f"this build of ONNX Runtime {version} failed a trial of its profiler"


def profiling_to(prefix: str) -> Any:
    """Options for a run that writes its profile to a file whose path starts so."""
    options = sys.modules["onnxruntime"].RunOptions()
    if hasattr(options, "enable_profiling"):
        options.enable_profiling, options.profile_file_prefix = True, prefix
        return options
    get_tag, enable = _functions()
    # pybind11 keeps the pointer right after the object's header.
    inner, tag = _POINTER.from_address(id(options) + object.__basicsize__), ctypes.c_char_p()
    options.logid = _TAG
    if get_tag(inner, ctypes.byref(tag)) or tag.value != _TAG.encode():
        raise LookupError("RunOptions is not laid out as we expect")
    options.logid = ""
    if enable(inner, prefix if os.name == "nt" else os.fsencode(prefix)):
        raise LookupError("ONNX Runtime refused to profile a run")
    return options


def run_tiny_model(prefix: str) -> None:
    """Makes a profiled run in a session of our own, whose pool has one idle thread."""
    session, feed = _tiny_session()
    session.run(None, feed, profiling_to(prefix))


@functools.cache
def _tiny_session() -> tuple[Any, dict[str, Any]]:
    import numpy
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(TINY_MODEL, options, ["CPUExecutionProvider"])
    # It is never freed: a forked child would wait for a thread that only its parent has.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
    return session, {"x": numpy.ones(1, "float32")}


@functools.cache
def _functions() -> tuple[Callable[..., int | None], Callable[..., int | None]]:
    package: Any = sys.modules["onnxruntime"]
    folder = glob.escape(os.path.join(os.path.dirname(package.__file__), "capi"))
    paths = glob.glob(f"{folder}/libonnxruntime.*") + glob.glob(f"{folder}/onnxruntime.dll")
    get_base = ctypes.CDLL(paths[0]).OrtGetApiBase
    get_base.restype = ctypes.POINTER(_POINTER)
    get_table, get_version = get_base()[:2]
    if ctypes.PYFUNCTYPE(ctypes.c_char_p)(get_version)().decode() != package.__version__:
        raise LookupError("the C library is of another release")
    table = ctypes.PYFUNCTYPE(ctypes.POINTER(_POINTER), ctypes.c_uint32)(get_table)(_API_VERSION)
    function = ctypes.PYFUNCTYPE(_POINTER, _POINTER, _POINTER)
    return function(table[_GET_RUN_TAG]), function(table[_ENABLE_PROFILING])


def _passes_in_a_child() -> bool:
    name = os.path.basename(sys.executable or "").lower()
    if getattr(sys, "frozen", False) or not name.startswith("python"):  # it would be the host
        return False
    with tempfile.TemporaryDirectory(prefix="opscope-") as folder:
        command = [sys.executable, "-I", "-S", __file__, folder, *map(os.path.abspath, sys.path)]
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=_TRIAL_SECONDS, cwd=folder
        )
    return done.stdout.endswith(b"passed")  # a host that ignores SIGCHLD would get no status


def _trial(folder: str, *import_path: str) -> None:
    """Runs in the child, and prints "passed" if a profile comes out as we expect."""
    with suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:] = import_path
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the host may have turned it off in its code
    run_tiny_model(os.path.join(folder, "trial"))
    (path,) = glob.glob(os.path.join(glob.escape(folder), "trial*"))
    with open(path, "rb") as file:
        (node,) = (event["args"] for event in json.load(file) if event["cat"] == "Node")
    if (node["op_name"], node["output_type_shape"]) == ("Neg", [{"float": [1]}]):
        print("passed", end="")


if __name__ == "__main__":
    _trial(*sys.argv[1:])
