"""Has the command's processes load our library for llama.cpp, through `LD_PRELOAD`.

The library does nothing in a process without llama.cpp. But every program that the command starts
must be able to load it: a 32-bit one prints a warning, and one with musl or a much older glibc does
not start. So nothing is preloaded unless `/bin/sh` starts with it.
"""

import os
import re
import socket
import subprocess
from contextlib import suppress
from typing import NamedTuple

from otel_opscope.engines.llama_cpp import MISSING, library_path

VARIABLE = "OPSCOPE_LLAMA_CPP"


class Preload(NamedTuple):
    listener: socket.socket
    secret: str
    variables: dict[str, str]


def why_not_preloaded() -> str | None:
    if (path := library_path()) is None:
        return MISSING
    if re.search(r"[\s:$]", str(path)):
        return f"llama.cpp cannot be timed, as LD_PRELOAD cannot hold the path {path}"
    # A library that needs a newer libc than a program's, as one built under Nix may, stops it dead.
    with suppress(OSError, subprocess.TimeoutExpired):
        environment = {**os.environ, "LD_PRELOAD": _libraries()}
        tried = subprocess.run(
            ["/bin/sh", "-c", ":"], env=environment, capture_output=True, timeout=5
        )
        if tried.returncode:
            said = os.fsdecode(tried.stderr).partition("\n")[0]
            return f"llama.cpp cannot be timed, as /bin/sh does not start with our library: {said}"
    return None


def _libraries() -> str:
    """The value of `LD_PRELOAD`. The user's libraries come first, as a sanitizer's must."""
    return " ".join(filter(None, [os.environ.get("LD_PRELOAD"), str(library_path())]))


def prepare_preload() -> Preload | None:
    """Opens the socket that the library reports to. None if the library cannot be preloaded.

    The socket is abstract, so that a worker with another user or root folder can reach it.
    """
    if why_not_preloaded():
        return None
    name, secret = f"opscope-{os.urandom(8).hex()}", os.urandom(16).hex()
    try:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        return None
    variables = {"LD_PRELOAD": _libraries(), VARIABLE: f"{os.getpid()}:{name}:{secret}"}
    return Preload(listener, secret, variables)
