"""vLLM's plugin. vLLM calls it in each of its processes, asked or not, and catches nothing.

It does nothing unless `OPSCOPE_ATTACH` is set, and a `VLLM_PLUGINS` list must name `opscope`.
There is no stat logger: merely installing one would override `--disable-log-stats`.
"""

import sys
from collections.abc import Callable
from typing import Any

from otel_opscope.core.guard import guarded
from otel_opscope.engines.interface import Host
from otel_opscope.runtime.attach import activation


def register() -> None:
    activation.plug_in("vllm", "vllm.v1.engine.utils", _watch_shutdown)


def _watch_shutdown(host: Host, module: str) -> None:
    """Collects the engines' last numbers, since by default vLLM gives them no time to exit."""

    def shutdown(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("procs", "timeout"), args, strict=False), **kwargs)
        if given.get("timeout") == 0:
            activation.before_killing([each.pid for each in given["procs"]])
        return original(*args, **kwargs)

    with guarded:
        host.wrap(sys.modules[module], "shutdown", shutdown)
