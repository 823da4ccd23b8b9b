"""The settings of a process. `api.start` describes each, and `runtime/settings.py` reads them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    enabled: bool = True
    budget: float = 0.005
    trace_every: int | None = None
    port: int | None = None
    host: str = "127.0.0.1"
    peak_flops_per_second: float | None = None
    peak_bytes_per_second: float | None = None
    measure_peaks: bool = True
    max_label_sets: int = 1000
    encode_profile: bool = False
    split_kernels: bool = False
    device_timing: str = "events"
    metrics_only: bool = False
    push_metrics: bool | None = None
    model_name: str | None = None
