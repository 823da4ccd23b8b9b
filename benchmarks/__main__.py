"""Runs each benchmark in a process of its own, so that none inherits another's heap."""

import subprocess
import sys

NAMES = (
    *("steps", "timers", "importing", "attribution", "generation", "serving", "torch_trace"),
    *("diff", "page", "top", "load", "stall", "forking", "fleet", "soak"),
    *("floors", "peaks", "first_minute", "advice", "causes", "record", "coverage"),
    *("pipelines", "compiled", "onnx_runtime", "llama_cpp", "batching"),
)

chosen = sys.argv[1:] or NAMES
if unknown := set(chosen) - set(NAMES):
    sys.exit(f"no benchmark is called {min(unknown)!r}; there are {', '.join(NAMES)}")
statuses = [subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]) for name in chosen]
sys.exit(any(statuses))
