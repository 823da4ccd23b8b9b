"""The part of `opscope run` that exports while the command runs, and reports when it ends."""

import socket
from dataclasses import replace

from prometheus_client import CollectorRegistry

from otel_opscope.cli.run.preloading import Preload
from otel_opscope.data.difference import since
from otel_opscope.data.profile import TABLES, Aggregates
from otel_opscope.data.rows import ModelRow
from otel_opscope.export.otlp import where_data_goes
from otel_opscope.report.layout import as_text, plural, printable
from otel_opscope.report.text import text_report, warm_up_note
from otel_opscope.results import Profile
from otel_opscope.runtime.exporters import Destinations
from otel_opscope.runtime.process import process
from otel_opscope.runtime.settings import Settings
from otel_opscope.runtime.tree.address import HubAddress
from otel_opscope.runtime.tree.native_servers import NativeServers
from otel_opscope.runtime.warm_up import WarmUp, only

_STRAGGLER_SECONDS = 1.0


class Launcher:
    """Adds up and exports the numbers of the command's processes."""

    def __init__(self, listener: socket.socket, address: HubAddress, settings: Settings) -> None:
        self.profile = Profile()
        self._native: NativeServers | None = None
        self._hub = process.place.become_hub(listener, address)
        # Our own processor time and memory would pass for the server's in the default registry.
        process.start(Destinations(registry=CollectorRegistry()), settings)

    def read_native_servers(self, preload: Preload, *, details_more: bool) -> None:
        """Starts counting the steps of llama.cpp's processes, which have no Python to do it in."""
        process.place.warm_up = WarmUp() if details_more else None
        self._native = NativeServers(preload.listener, preload.secret)
        self._native.start()

    def destinations(self) -> str:
        settings, url = process.settings, process.exporters and process.exporters.url
        served = [f"the live page is at {url}/ and the metrics at {url}/metrics"] if url else []
        return "; ".join(served + where_data_goes(is_served=True, push=settings.push_metrics))

    def conclude(self) -> None:
        """Takes the last totals into `profile`, and stops exporting."""
        self._hub.wait_for_members(_STRAGGLER_SECONDS)
        if self._native:
            self._native.finish()
        if exporters := process.exporters:
            self.profile = Profile(**vars(exporters.read(close_up=True).profile))
        process.shutdown()

    @property
    def has_timed(self) -> bool:
        """Whether any model was reached. A worker that was killed early leaves only a drop."""
        is_lost = any(row.what == "process" for row in self.profile.dropped)
        if self._native and self._native.has_met_any:
            return True
        return is_lost or any(getattr(self.profile, name) for name in TABLES if name != "dropped")

    def report(self) -> str:
        own = [warm_up.profile] if (warm_up := process.place.warm_up) else []
        return final_report(self.profile, Aggregates.merge([self._hub.warm_up(), *own]))


def final_report(profile: Aggregates, first_steps: Aggregates) -> str:
    """What --report prints: the warm steps, with the cold ones apart."""
    if not (profile.steps or profile.bricks or profile.phases or profile.tiles or profile.thunks):
        return "Nothing was timed: no model was called. `opscope doctor` may say why.\n"
    counts = {row.labels: row.count for row in profile.steps}
    # A kind of step that ran only once is shown cold, rather than not at all.
    repeated = {(r.model, r.step) for r in first_steps.steps if counts.get(r.labels, 0) > r.count}
    cold = only(first_steps, repeated)
    warm = since(profile, cold)
    warm = replace(warm, models=tuple(_without_cold(row, profile, cold) for row in warm.models))
    detailed, steps = (
        sum(getattr(row, name) for row in warm.steps) for name in ("detailed", "count")
    )
    notes = [f"Detailed {detailed:,} of {plural(steps, 'step')}."] if steps else []
    if cold.steps:
        notes.append(warm_up_note(cold))
        notes += ["Requests and their phases include the warm-up."] if warm.requests else []
    if lone := sorted({r.step for r in first_steps.steps if (r.model, r.step) not in repeated}):
        notes.append(f"Ran only once, so shown with its warm-up: {', '.join(lone)}.")
    return text_report(warm) + as_text(map(printable, notes))


def _without_cold(row: ModelRow, whole: Aggregates, cold: Aggregates) -> ModelRow:
    """Takes the cold steps' share off a model's time between steps."""
    steps, cold_steps = (
        sum(each.count for each in part.steps if each.model == row.model) for part in (whole, cold)
    )
    theirs_ns = row.between_steps_ns * cold_steps // (steps or 1)
    return replace(row, between_steps_ns=row.between_steps_ns - theirs_ns)
