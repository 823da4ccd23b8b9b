"""The report's figures as PromQL. `report/losses.py` defines them for a profile."""

from dataclasses import dataclass

from .promql import first_of, mean, positive, rate, ratio, total

STEP = "model, step"
BRICK = f"{STEP}, brick, category, clock"
STEP_DURATION = "opscope_step_duration_seconds"


@dataclass(frozen=True)
class Window:
    """The `window` that ends now, or the one that ended `baseline` earlier."""

    earlier: bool = False

    def sum(self, by: str, name: str, *matchers: str) -> str:
        return total(by, rate(name, *matchers, earlier=self.earlier))

    def steps(self, by: str = STEP) -> str:
        return self.sum(by, f"{STEP_DURATION}_count")

    def step_seconds(self, by: str = STEP) -> str:
        return self.sum(by, f"{STEP_DURATION}_sum")

    def step_time(self, by: str = STEP) -> str:
        return mean(STEP_DURATION, by, earlier=self.earlier)

    def tokens(self, by: str = STEP) -> str:
        """A prefill's prompt, and elsewhere the output if there is any."""
        kinds = ('type="input", step="prefill"', 'type="output"', 'type="input"')
        return first_of(*(positive(self.sum(by, "opscope_tokens_total", kind)) for kind in kinds))

    def token_rate(self, by: str = STEP) -> str:
        return ratio(self.tokens(by), self.step_seconds(by))

    def sequences(self, by: str = STEP) -> str:
        return ratio(self.sum(by, "opscope_step_sequences_total"), self.steps(by))

    def context(self) -> str:
        names = "opscope_step_context_tokens_total", "opscope_step_sequences_total"
        return ratio(*(self.sum(STEP, name) for name in names))

    def brick_seconds(self, by: str, *matchers: str) -> str:
        """Absent if no detailed step fell in the window."""
        return positive(self.sum(by, "opscope_brick_duration_seconds_sum", *matchers))

    def floor(self, by: str, *matchers: str) -> str:
        return positive(self.sum(by, "opscope_brick_floor_seconds_total", *matchers))

    def floored_seconds(self, by: str, *matchers: str) -> str:
        """The time of the calls that have a floor."""
        costed, floor = (
            rate(f"opscope_brick_{name}_seconds_total", *matchers, earlier=self.earlier)
            for name in ("costed", "floor")
        )
        return total(by, f"{costed} and {floor}")

    def lost(self, by: str, *matchers: str) -> str:
        return f"({self.floored_seconds(by, *matchers)} - {self.floor(by, *matchers)})"

    def of_roof(self, by: str) -> str:
        return ratio(self.floor(by), self.floored_seconds(by))

    def a_token(self, series: str) -> str:
        """Or a step, where there are no tokens."""
        units = first_of(self.tokens(), positive(self.steps()))
        return f"({series} / on ({STEP}) group_left () {units})"

    def idle_share(self) -> str:
        """Of the steps whose GPU time is known."""
        names = "opscope_step_gap_seconds_total", "opscope_step_gpu_known_seconds_total"
        return ratio(*(self.sum(STEP, name) for name in names))

    def allowed_seconds(self) -> str:
        """The steps' time if every brick ran at its floor, judged on the device's clock if any."""

        def on(clock: str, seconds: str) -> str:
            unfloored = f"clamp_min({seconds} - {self.floored_seconds(STEP, clock)}, 0)"
            return f"({self.floor(STEP, clock)} + {unfloored})"

        # A host brick's time may lie inside the gap, so the two cannot both be taken off.
        seconds = self.step_seconds()
        busy = first_of(f"{seconds} * (1 - {self.idle_share()})", seconds)
        return first_of(on('clock="device"', busy), on('clock="host"', seconds))

    def allowed_token_rate(self) -> str:
        return ratio(self.tokens(), self.allowed_seconds())


NOW, EARLIER = Window(), Window(earlier=True)
