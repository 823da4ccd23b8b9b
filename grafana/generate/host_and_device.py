"""Whether the device waits for the host: steps, phases, thunks and tiles."""

from .board import Board
from .figures import NOW, STEP
from .panels import COUNT, FLOPS, SECONDS, SHARE, Column, Panel, over_time, table
from .promql import mean, positive, ratio


def _steps() -> list[Panel]:
    empty = "No step has GPU time in this window. Eager code needs device_timing=full"
    idle, wall = NOW.idle_share(), NOW.step_time()
    encoding, gap = (NOW.sum(STEP, f"opscope_step_{x}_seconds_total") for x in ("encode", "gap"))
    summary = table(
        "Steps",
        "Means for one step. Those with no GPU time are taken to idle for the same share as those "
        "that have it. Thunks may overlap the GPU's work, and so exceed the gap.",
        STEP,
        [
            Column("wall", SECONDS, f"({wall} and {idle})"),
            Column("GPU", SECONDS, f"({wall} * (1 - {idle}))"),
            Column("gap", SECONDS, f"({wall} * {idle})"),
            Column("GPU idle", SHARE, idle),
            Column("thunks ÷ gap", SHARE, ratio(encoding, gap)),
        ],
        largest_first="gap",
        empty=empty,
    )
    description = "The gap's share of wall time, in the steps whose GPU time is known."
    history = over_time("GPU idle", description, SHARE, {"{{model}} {{step}}": idle}, empty)
    return [summary.span(12), history]


def _phases() -> list[Panel]:
    by, empty = f"{STEP}, phase", "No phases were timed in this window"
    wall, gpu, gap = (f"opscope_phase_{name}_seconds" for name in ("duration", "gpu", "gap"))
    gpu_seconds, gap_seconds = (NOW.sum(by, f"{each}_sum") for each in (gpu, gap))
    summary = table(
        "Phases",
        "Means for one call. GPU time, gap and idle share are of the calls whose GPU time is "
        "known. Phases may nest, so rows do not add up.",
        by,
        [
            Column("wall", SECONDS, mean(wall, by)),
            Column("GPU", SECONDS, mean(gpu, by)),
            Column("gap", SECONDS, mean(gap, by)),
            Column("GPU idle", SHARE, ratio(gap_seconds, f"({gpu_seconds} + {gap_seconds})")),
        ],
        largest_first="gap",
        empty=empty,
    )
    unknown = "No phase has GPU time in this window"
    histories = (
        ("Wall time", "A phase's mean time on the host's clock.", wall, empty),
        ("GPU time", "A phase's mean time on the device, where it is known.", gpu, unknown),
        ("Gap", "Wall time less GPU time: how long the device idled in a phase.", gap, unknown),
    )
    name = "{{model}} {{step}} {{phase}}"
    return [summary] + [
        over_time(title, description, SECONDS, {name: mean(histogram, by)}, otherwise).span(8)
        for title, description, histogram, otherwise in histories
    ]


def _thunks() -> list[Panel]:
    by, empty = f"{STEP}, thunk", "No thunks were timed in this window"
    histogram = "opscope_thunk_encode_duration_seconds"

    def a_step(end: str) -> str:
        own = positive(NOW.sum(by, histogram + end))
        return f"({own} / on ({STEP}) group_left () {positive(NOW.steps())})"

    summary = table(
        "Thunks",
        "The host's time to issue each op to a device. It is not the op's execution.",
        by,
        [
            Column("time a step", SECONDS, a_step("_sum")),
            Column("calls a step", COUNT, a_step("_count")),
            Column("time a call", SECONDS, mean(histogram, by)),
        ],
        largest_first="time a step",
        empty=empty,
    )
    share = ratio(positive(NOW.sum(STEP, f"{histogram}_sum")), NOW.step_seconds())
    history = over_time(
        "Encoding as a share of step time",
        "Near 100%, a step lasts as long as the host takes to issue its ops.",
        SHARE,
        {"{{model}} {{step}}": share},
        empty,
    )
    return [summary.span(12), history]


def _tiles() -> list[Panel]:
    histogram, empty = "opscope_tile_duration_seconds", "No tiles were timed in this window"
    flops, elements = (
        ratio(NOW.sum("level", f"opscope_tile_{name}_total"), NOW.sum("level", f"{histogram}_sum"))
        for name in ("flops", "elements")
    )
    summary = table(
        "Tiles",
        "A tile's time includes the tiles inside it. Tiles have no model or step kind.",
        "level",
        [
            Column("time a tile", SECONDS, mean(histogram, "level")),
            Column("FLOP/s", FLOPS, flops),
            Column("elements/s", COUNT, elements),
        ],
        largest_first="time a tile",
        empty=empty,
    )
    description = "FLOP/s at each level. One far below the level inside it spends time elsewhere."
    history = over_time("Tile rate", description, FLOPS, {"{{level}}": flops}, empty)
    return [summary.span(12), history]


BOARD = Board(
    "host-and-device",
    "Host and device",
    __doc__,
    {"Steps": _steps(), "Phases": _phases(), "Thunks": _thunks(), "Tiles": _tiles()},
)
