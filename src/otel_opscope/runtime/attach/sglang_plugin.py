"""SGLang's plugin. SGLang calls it in each of its processes, asked or not.

It does nothing unless `OPSCOPE_ATTACH` is set, and a `SGLANG_PLUGINS` list must name `opscope`.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from otel_opscope.core.guard import guarded
from otel_opscope.engines.interface import Host
from otel_opscope.runtime.attach import activation


def register() -> None:
    activation.plug_in("sglang", "psutil", _watch_shutdown)


def _watch_shutdown(host: Host, module: str) -> None:
    """Collects a scheduler's last numbers before SGLang kills it, after Ctrl-C or a crash."""

    def kill(original: Callable[[Any], None], process: Any) -> None:
        if process.pid != os.getpid():
            activation.before_killing([process.pid])
        original(process)

    with guarded:
        host.wrap(sys.modules[module].Process, "kill", kill)
