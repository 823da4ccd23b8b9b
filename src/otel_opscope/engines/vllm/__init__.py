"""vLLM: its front end, scheduler and workers. `hooks` lists every place where we enter it."""

KNOWN_RELEASES = ("0.35", "0.36")
"""The releases that we have run. Any other is attached to as well, as far as it fits."""


def is_known(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in KNOWN_RELEASES
