"""A program that attaches us to every library that is installed, and prints what that patched."""

import importlib
import os
import sys
from collections import defaultdict
from contextlib import suppress

from otel_opscope.core.patches import held_patches
from otel_opscope.runtime.attach import activation, sglang_plugin, vllm_plugin
from otel_opscope.runtime.attach.bootstrap.opscope_engines import ENGINES
from otel_opscope.runtime.settings import ATTACH_VARIABLE

_FOR_A_MODEL = {
    "each model": "the `_compiled_call_impl` attribute of its modules",
    "whole requests": "a model's own `generate`, each pipeline class as it is defined, and the "
    "tokenisers and processors of a diffusers pipeline",
    "detailed steps": "the attention, rotary, mask and cache functions that the model calls",
    "detailed steps on a GPU": "torch._inductor.runtime.triton_heuristics.CachingAutotuner.run",
}
_ALWAYS = {
    "imports": "finders on sys.meta_path, which load nothing themselves",
    "our warnings": "a filter on logging.lastResort",
}


def _import(*modules: str) -> None:
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)


def main() -> None:
    os.environ[ATTACH_VARIABLE] = "1"
    activation.activate()
    _import(*ENGINES)
    if torch := sys.modules.get("torch"):
        torch.nn.Linear(2, 2)(torch.ones(1, 2))
    found, by_purpose = set(held_patches()), defaultdict(set)
    for server, plugin in (("vllm", vllm_plugin), ("sglang", sglang_plugin)):
        _import(server)
        if server in sys.modules:  # last, since it takes the place of the others
            plugin.register()
            hooks = importlib.import_module(f"otel_opscope.engines.{server}.hooks")
            _import(*hooks.TRIGGERS)
            by_purpose[f"each scheduler of {server}"].add(hooks.SCHEDULER_METHODS)
    for patch in found.union(held_patches()):
        by_purpose[patch.purpose].add(str(patch))
    listed = {purpose: ", ".join(sorted(names)) for purpose, names in by_purpose.items()}
    for purpose, names in sorted((listed | _ALWAYS | (_FOR_A_MODEL if torch else {})).items()):
        print("patch", purpose, names, sep="\t")


if __name__ == "__main__":
    main()
