"""Has the command's processes load our library for llama.cpp, which does nothing in any other."""

import os
import re
import socket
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
    return None


def prepare_preload() -> Preload | None:
    """The socket is abstract, so that a worker with another user or root folder can reach it."""
    if why_not_preloaded():
        return None
    name, secret = f"opscope-{os.urandom(8).hex()}", os.urandom(16).hex()
    try:
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
    except OSError:
        return None
    # The user's come first, as a sanitizer's must.
    libraries = " ".join(filter(None, [os.environ.get("LD_PRELOAD"), str(library_path())]))
    variables = {"LD_PRELOAD": libraries, VARIABLE: f"{os.getpid()}:{name}:{secret}"}
    return Preload(listener, secret, variables)
