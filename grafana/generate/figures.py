"""The report's figures as PromQL. `report/losses.py` defines them for a profile.

They differ where metrics hold less than a profile: sampled bricks are predicted from the latest
detailed steps and not from all, and bricks' floors say what is allowed only if they cover half of
the time.
"""

from dataclasses import dataclass

from .promql import first_of, mean, positive, rate, ratio, total

STEP = "model, step"
BRICK = f"{STEP}, brick, category, clock"
STEP_DURATION = "opscope_step_duration_seconds"
_FLOORED = "opscope_step_floored_seconds_total"
_HOST, _DEVICE = 'clock="host"', 'clock="device"'
# Where bricks' floors cover less of the time, their sum may be far below the true floor.
_LEAST_COVERED = 0.5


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
        """The tokens that a rate counts, as `tokens_of` in `report/sample.py` defines them."""

        def computed(*matchers: str) -> str:
            given = self.sum(by, "opscope_tokens_total", 'type="input"', *matchers)
            cached = self.sum(by, "opscope_cached_tokens_total", *matchers)
            return first_of(f"{given} - {cached}", given)

        output = self.sum(by, "opscope_tokens_total", 'type="output"')
        both = "(" + computed('step="mixed"') + f" + {output})"
        return first_of(*map(positive, (computed('step="prefill"'), both, output, computed())))

    def token_rate(self, by: str = STEP) -> str:
        return ratio(self.tokens(by), self.step_seconds(by))

    def sequences(self, by: str = STEP) -> str:
        return ratio(self.sum(by, "opscope_step_sequences_total"), self.steps(by))

    def context(self) -> str:
        names = "opscope_step_context_tokens_total", "opscope_step_sequences_total"
        return ratio(*(self.sum(STEP, name) for name in names))

    def brick_seconds(self, by: str, *matchers: str) -> str:
        """The time of bricks. It is absent if none ran in the window."""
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
        """A series divided by the tokens, or by the steps where there are no tokens."""
        units = first_of(self.tokens(), positive(self.steps()))
        return f"({series} / on ({STEP}) group_left () {units})"

    def idle_share(self) -> str:
        """The GPU's idle share of the steps whose GPU time is known."""
        names = "opscope_step_gap_seconds_total", "opscope_step_gpu_known_seconds_total"
        return ratio(*(self.sum(STEP, name) for name in names))

    def of_allowed(self) -> str:
        """The steps' floors over their time. Where they have none, their bricks' floors serve."""

        def by_bricks(clock: str, whole: str) -> str:
            covered = ratio(self.floored_seconds(STEP, clock), whole)
            return f"({ratio(self.floor(STEP, clock), seconds)} and {covered} >= {_LEAST_COVERED})"

        seconds = self.step_seconds()
        return first_of(
            self._of_floored("floor"),
            by_bricks(_DEVICE, self.brick_seconds(STEP, _DEVICE)),
            f"({by_bricks(_HOST, seconds)} unless {self.brick_seconds(STEP, _DEVICE)})",
        )

    def covered(self) -> str:
        """The share of the time that has a floor."""
        seconds = self.step_seconds()
        return first_of(
            ratio(positive(self.sum(STEP, _FLOORED)), seconds),
            ratio(self.floored_seconds(STEP, _DEVICE), self.brick_seconds(STEP, _DEVICE)),
            ratio(positive(self.floored_seconds(STEP, _HOST)), seconds),
        )

    def of_peak_flops(self) -> str:
        return self._of_floored("compute_floor")

    def of_peak_bytes(self) -> str:
        return self._of_floored("memory_floor")

    def _of_floored(self, name: str) -> str:
        least = positive(self.sum(STEP, f"opscope_step_{name}_seconds_total"))
        return ratio(least, self.sum(STEP, _FLOORED))

    def allowed_token_rate(self) -> str:
        return ratio(self.token_rate(), self.of_allowed())


NOW, EARLIER = Window(), Window(earlier=True)
