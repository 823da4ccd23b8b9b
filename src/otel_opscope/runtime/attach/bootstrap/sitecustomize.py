"""Python imports this at start-up in each process under `opscope run`.

It loads us only once the process imports an engine's library or our package, and then stands aside
for the `sitecustomize` that it hid.

It is found through `PYTHONPATH`, so a Python that is started with `-I`, `-E` or `-S`, or with that
variable replaced, is not reached.
"""

import os
import sys


def _imported(name: str) -> None:
    try:
        from otel_opscope.runtime.attach import activation
    except Exception as error:
        if name in ("torch", "onnxruntime") and sys.stderr:
            sys.stderr.write(
                f"opscope: {sys.executable} is not instrumented: {error}. "
                "Install otel-opscope for that Python.\n"
            )
    else:
        activation.activate()
        activation.adapt_to(name)


def _bootstrap() -> None:
    if sys.version_info >= (3, 10):  # noqa: UP036 (any Python in the tree gets here)
        hooks = __import__("opscope_import_hooks").ImportHooks()
        # All are awaited from the start, since one may be imported inside another.
        for name in ("otel_opscope", *__import__("opscope_engines").ENGINES):
            hooks.after(name, lambda name=name: _imported(name))
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _bootstrap()
