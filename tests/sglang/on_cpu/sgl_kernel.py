"""Stands in for SGLang's compiled kernels, which it imports on a CPU even where it calls none."""

import sys
from functools import partial
from types import ModuleType

__path__ = []


def __getattr__(name):
    if name.endswith("_cpu"):
        return partial(_refuse, name)
    raise AttributeError(name)


def _refuse(name, *_, **__):
    raise NotImplementedError(f"sgl_kernel.{name} is not installed")


mamba = sys.modules["sgl_kernel.mamba"] = ModuleType("sgl_kernel.mamba")
mamba.__getattr__ = __getattr__
