"""SGLang's plugin. SGLang calls it in each of its processes, asked or not."""

import os
import sys
from collections.abc import Callable
from typing import Any

from otel_opscope.core.guard import guarded
from otel_opscope.engines.interface import Host
from otel_opscope.runtime.attach import activation


def register() -> None:
    with guarded:
        if not activation.is_first_call_by("sglang"):
            return
        from otel_opscope.engines.sglang import hooks
        from otel_opscope.engines.sglang.arrivals import features

        features.name_release(sglang := sys.modules.get("sglang"))
        if hooks.fits(sglang):
            activation.leave_models_to("sglang", hooks.TRIGGERS, hooks.install)
            activation.leave_models_to("sglang", ["psutil"], _watch_shutdown)
        activation.activate()


def _watch_shutdown(host: Host, module: str) -> None:
    """After SIGTERM, SGLang lets its schedulers exit. After Ctrl-C or a crash, it kills them."""

    def kill(original: Callable[[Any], None], process: Any) -> None:
        if process.pid != os.getpid():
            activation.before_killing([process.pid])
        original(process)

    with guarded:
        host.wrap(sys.modules[module].Process, "kill", kill)
