"""Fetches the profile of a running process."""

import contextlib
import os
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

TIMEOUT_SECONDS = 30
_SCHEME = re.compile(r"https?://", re.IGNORECASE)
_HOST_AND_PORT = re.compile(r"(localhost|[\d.]{7,15}|\[[\da-f:]+\]):\d+(/\w*)?", re.IGNORECASE)
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1")


def is_url(source: str) -> bool:
    """Whether a SOURCE is an address. A bare one must be numeric or localhost, and no file."""
    bare = _HOST_AND_PORT.fullmatch(source) and not os.path.exists(source)
    return bool(bare or _SCHEME.match(source))


def process_url(address: str) -> str:
    """The URL for an address where no file can be meant: any HOST:PORT, or a local PORT."""
    url = address
    if port := re.fullmatch(r":?(\d+)", address):
        url = f"http://127.0.0.1:{port[1]}"
    elif re.fullmatch(r"[^/\s]+:\d+(/\S*)?", address):
        url = f"http://{address}"
    with contextlib.suppress(ValueError):
        if _SCHEME.match(url) and urlsplit(url).hostname and urlsplit(url).port != 0:
            return url
    raise ValueError(f"{address}: not an http URL, HOST:PORT or PORT")


@contextlib.contextmanager
def open_url(source: str, timeout: float = TIMEOUT_SECONDS) -> Iterator[Iterator[bytes]]:
    """Fetches in chunks. A process's address, or its `/metrics`, stands for its `/profile`."""
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    url = urlsplit(source if _SCHEME.match(source) else f"http://{source}")
    if not url.path or url.path.endswith(("/", "/metrics")):
        url = url._replace(path=url.path.rpartition("/")[0] + "/profile")
    direct = [ProxyHandler({})] if _LOOPBACK.fullmatch(url.hostname or "") else []
    try:
        with build_opener(*direct).open(url.geturl(), timeout=timeout) as response:
            yield iter(lambda: response.read(1 << 20), b"")
    except (OSError, HTTPException) as error:
        cause = error if hasattr(error, "code") else getattr(error, "reason", error)
        raise OSError(f"{source}: no profile could be fetched ({cause})") from None
