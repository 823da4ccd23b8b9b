"""vLLM's plugin. vLLM calls it in each of its processes, asked or not, and catches nothing.

There is no stat logger: merely installing one would override `--disable-log-stats`.
"""

import sys
from collections.abc import Callable
from typing import Any

from otel_opscope.core.guard import guarded
from otel_opscope.engines.interface import Host
from otel_opscope.runtime.attach import activation


def register() -> None:
    with guarded:
        if not activation.is_first_call_by("vllm"):
            return
        from otel_opscope.engines.vllm import hooks
        from otel_opscope.engines.vllm.batches import features

        features.name_release(vllm := sys.modules.get("vllm"))
        if hooks.fits(vllm):
            activation.leave_models_to("vllm", hooks.TRIGGERS, hooks.install)
            activation.leave_models_to("vllm", ["vllm.v1.engine.utils"], _watch_shutdown)
        activation.activate()


def _watch_shutdown(host: Host, module: str) -> None:
    """By default vLLM gives its engines no time to exit."""

    def shutdown(original: Callable[..., None], procs: Any, timeout: float | None = None) -> None:
        if timeout == 0:
            activation.before_killing([each.pid for each in procs])
        original(procs, timeout)

    with guarded:
        host.wrap(sys.modules[module], "shutdown", shutdown)
