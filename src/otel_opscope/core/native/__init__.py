"""Picks the recorder: the C one if it was built, unless `OPSCOPE_RECORDER=python`.

The recorder keeps the sums of steps and calls. It never calls an SDK, since one span takes as long
as a hundred timers: scrapes read the sums, and spans are made later, with their true times.
The Python one serves where there is no compiler or no GIL. Tests hold the two to the same results.
"""

import logging
import os
import sys
from functools import cache
from typing import TYPE_CHECKING

__all__ = ["recorder", "warn_if_unbuilt"]

_DECLINED = os.environ.get("OPSCOPE_RECORDER", "").strip().lower() == "python"

if TYPE_CHECKING or _DECLINED:
    from otel_opscope.core.native import reference as recorder
else:
    try:
        from otel_opscope.core.native import _recorder as recorder
    except ImportError:
        from otel_opscope.core.native import reference as recorder


@cache
def warn_if_unbuilt() -> None:
    """Warns once that the C recorder is missing, since installers hide a failed build."""
    is_free_threaded = "t" in getattr(sys, "abiflags", "")  # where it is never built
    if recorder.NAME == "python" and not (_DECLINED or is_free_threaded):
        logging.getLogger("otel_opscope").warning(
            "otel-opscope is using its slower Python recorder, as the C one was not built. "
            "Reinstall it with a C compiler and Python's headers, bypassing the installer's cache, "
            "or set OPSCOPE_RECORDER=python to silence this"
        )
