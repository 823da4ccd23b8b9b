"""Builds the C parts where they can be built, and puts the stack's files in the package."""

import runpy
import shutil
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

recorder = Extension(
    "otel_opscope.core.native._recorder",
    ["src/otel_opscope/core/native/_recorder.c"],
    depends=sorted(map(str, Path("src/otel_opscope/core/native").glob("*.h"))),
    optional=True,  # the package falls back to Python
)
peak_kernel = Extension(
    "otel_opscope.ops.peak_kernel._kernel",
    ["src/otel_opscope/ops/peak_kernel/_kernel.c"],
    extra_compile_args=["-O3", "-ffp-contract=fast"],  # whatever CFLAGS say, or it finds no peak
    optional=True,  # `opscope peaks` falls back to torch
)
# Not a Python module: it is loaded into llama.cpp's process.
hooks_folder = Path("src/otel_opscope/engines/llama_cpp/native")
llama_cpp_hooks = Extension(
    "otel_opscope.engines.llama_cpp.native._hooks",
    [str(hooks_folder / "_hooks.c")],
    depends=[*sorted(map(str, hooks_folder.glob("*.h"))), *recorder.depends],
    # llama.cpp's exceptions pass through it.
    extra_compile_args=["-fvisibility=hidden", "-fasynchronous-unwind-tables"],
    libraries=["dl", "pthread"],
    optional=True,  # `opscope doctor` says that this engine is missing
)
extensions = [peak_kernel]
# The C recorder relies on the GIL, and importing it would switch the GIL back on for the host.
if not sysconfig.get_config_var("Py_GIL_DISABLED"):
    extensions.append(recorder)
if sysconfig.get_platform() in ("linux-x86_64", "linux-aarch64"):
    extensions.append(llama_cpp_hooks)


class BuildWithStack(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # `opscope stack` then reads the clone
            return
        stack = runpy.run_path("src/otel_opscope/cli/stack.py")
        folder = Path(self.build_lib, "otel_opscope", stack["PACKAGED_FOLDER"])
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in stack["stack_files"](Path()).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


setup(cmdclass={"build_py": BuildWithStack}, ext_modules=extensions)
