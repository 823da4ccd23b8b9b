"""Tells a shortage of file descriptors or memory, which may pass, from a failure that will not."""

import errno
import os
from contextlib import ExitStack

_SPARE_DESCRIPTORS = 8


def is_shortage(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def has_spare_descriptors() -> bool:
    try:
        with ExitStack() as opened:
            for _ in range(_SPARE_DESCRIPTORS):
                opened.enter_context(open(os.devnull, "rb", buffering=0))
    except OSError as error:
        return not is_shortage(error)
    return True
