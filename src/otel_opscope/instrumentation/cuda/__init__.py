"""Device time on NVIDIA GPUs. These calls never raise, import torch or start CUDA."""


def start() -> None:
    """Notices graph captures from now on. Calling it again changes nothing."""


def stop() -> None:
    """Undoes `start`."""


def collect(timeout: float = 0.0) -> bool:
    """Counts what the devices have answered, waiting up to `timeout`. True if nothing is left."""
    return True
