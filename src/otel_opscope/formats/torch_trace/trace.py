"""Sorts events into records. This is the loop that every event goes through."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from math import isnan

from otel_opscope.data.vocabulary import as_label
from otel_opscope.formats.torch_trace.inputs import read_inputs
from otel_opscope.formats.torch_trace.marks import Mark, is_mark, mark_of
from otel_opscope.formats.torch_trace.records import Kind, TracedOp, Work
from otel_opscope.formats.torch_trace.schema import MAX_TIME_US, Args, Event
from otel_opscope.ops.formulas import Cost
from otel_opscope.ops.table import UNNAMED, Nesting, Rule, kernel_rule, op_rule

_OP, _RUNTIME, _KERNEL, _TRANSFER, _ANNOTATION = range(1, 6)
# Those with capitals are from before PyTorch 1.13.
_CATEGORIES: dict[str | None, int] = {
    **dict.fromkeys(("cpu_op", "Operator"), _OP),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), _RUNTIME),
    **dict.fromkeys(("xpu_runtime", "xpu_driver", "mtia_runtime"), _RUNTIME),
    **dict.fromkeys(("privateuse1_runtime", "privateuse1_driver"), _RUNTIME),
    **dict.fromkeys(("kernel", "Kernel"), _KERNEL),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), _TRANSFER),
    "user_annotation": _ANNOTATION,
}
# These are no work of a device, or only repeat what other events say.
_SKIPPED = frozenset(
    {"python_function", "gpu_user_annotation", "user_annotation", "Trace", "overhead", "ac2g"}
    | {"cuda_sync", "cuda_event", "xpu_sync", "cuda_profiler_range", "external_correlation"}
)
_ON_A_DEVICE = re.compile(r"kernel|device|[ghntx]pu|mtia|mlu|mps", re.IGNORECASE)
_WITH_A_DURATION = frozenset("XBb")
_MOST_UNREAD_KINDS = 8
_STARTS_NO_WORK = re.compile(
    r"(cuda|cu|hip)(?!.*(Launch|Memcpy|Memset))"
    r".*(Get|SetAttribute|Query|Synchronize|IsCapturing|Event|Occupancy|Peek|Malloc|Free)"
)
_NO_ARGS = Args()
_MAX_AMOUNT = 2**63 - 1

Thread = tuple[object, object]


class Trace:
    """The records of a trace's events: ops and calls of the runtime by thread, and the rest."""

    def __init__(self) -> None:
        self.ops: dict[Thread, list[TracedOp]] = defaultdict(list)
        self.wrappers: dict[Thread, list[TracedOp]] = defaultdict(list)
        """Ops that only pass their work on, such as `linear`. They count on the host's clock."""
        self.runtime_calls: dict[Thread, list[TracedOp]] = defaultdict(list)
        self.kernels: list[Work] = []
        self.transfers: list[Work] = []
        self.marks: list[Mark] = []
        self.untimed = 0
        """Events left out for having no start or no duration."""
        self.unread = Counter[str]()
        """Events left out for being of a kind that we do not know, by that kind."""
        self.has_unread_device = False
        self._op_kinds: dict[str, tuple[Kind, dict[Thread, list[TracedOp]], Rule]] = {}
        self._costed_kinds: dict[tuple[str, bytes], Kind] = {}
        self._runtime_kinds: dict[str, Kind | None] = {}
        self._work_kinds: dict[tuple[int, str], Kind] = {}

    @property
    def lacks_shapes(self) -> bool:
        """Whether it has ops that we could cost, and the sizes of none."""
        signatures = [signature for _, signature in self._costed_kinds]
        return bool(signatures) and all(each.startswith(b"null") for each in signatures)

    def add(self, events: list[Event], place: Callable[[int], str]) -> None:
        event, categories = None, _CATEGORIES
        op_kinds, costed_kinds, work_kinds = self._op_kinds, self._costed_kinds, self._work_kinds
        try:
            for event in events:
                category = categories.get(event.cat)
                if category is None or event.ph != "X":
                    if event.ph in _WITH_A_DURATION and event.cat not in _SKIPPED:
                        self._count_unread(event)
                    continue
                start, dur = event.ts, event.dur
                if not (dur >= 0.0 and start >= 0.0 and start + dur < MAX_TIME_US):
                    self._refuse_times(event, category)
                    continue
                name, args = event.name or "", event.args or _NO_ARGS
                if category == _OP:
                    known = op_kinds.get(name) or self._learn_op(name, event)
                    if known is None:
                        continue
                    kind, threads, rule = known
                    if rule.formula is not None:
                        key = name, b",".join((args.dims, args.strides, args.types, args.values))
                        kind = costed_kinds.get(key) or self._learn_cost(key, kind, rule)
                    threads[event.pid, event.tid].append(TracedOp(start, dur, kind, args.external))
                elif category == _RUNTIME:
                    if name not in self._runtime_kinds:
                        self._learn_runtime_call(name)
                    if runtime_kind := self._runtime_kinds[name]:
                        call = TracedOp(start, dur, runtime_kind, args.correlation, True)
                        self.runtime_calls[event.pid, event.tid].append(call)
                elif category == _ANNOTATION:
                    if is_mark(name):
                        self.marks.append(mark_of(name, start, dur))
                else:
                    kind = work_kinds.get((category, name)) or self._learn_work(category, name)
                    device = args.device
                    if device is None:
                        device = event.pid if isinstance(event.pid, int) else 0
                    external = args.external or args.old_external
                    work = Work(start, dur, kind, device, args.correlation, external, start)
                    if category == _KERNEL:
                        self.kernels.append(work)
                    else:
                        work.bytes = None if isinstance(args.bytes, str) else args.bytes
                        self.transfers.append(work)
        except (ValueError, RecursionError) as error:
            index = next(index for index, each in enumerate(events) if each is event)
            raise ValueError(f"{place(index)}: {error}") from None

    def _count_unread(self, event: Event) -> None:
        kind = as_label(event.cat or "no cat", "cat") + f" (ph {event.ph})" * (event.ph != "X")
        has_room = kind in self.unread or len(self.unread) < _MOST_UNREAD_KINDS
        self.unread[kind if has_room else "others"] += 1
        args = event.args or _NO_ARGS
        self.has_unread_device |= bool(_ON_A_DEVICE.search(kind)) or args.device is not None

    def _refuse_times(self, event: Event, category: int) -> None:
        if category == _ANNOTATION and not is_mark(event.name or ""):
            return
        for key, value in (("ts", event.ts), ("dur", event.dur)):
            if value < 0:
                raise ValueError(f"{key} must not be negative, and is {value:g}")
        if not isnan(event.ts + event.dur):
            raise ValueError(f"ts plus dur must be under {MAX_TIME_US:g} microseconds")
        self.untimed += 1

    def _learn_op(
        self, name: str, event: Event
    ) -> tuple[Kind, dict[Thread, list[TracedOp]], Rule] | None:
        if is_mark(name):  # older traces list annotations among the ops
            self.marks.append(mark_of(name, event.ts, event.dur))
            return None
        rule = op_rule(name, taken_apart=True)
        kind = Kind(name, rule.brick, rule.category, whole=rule.nesting is Nesting.WHOLE)
        threads = self.wrappers if rule.nesting is Nesting.WRAPPER else self.ops
        known = self._op_kinds[name] = kind, threads, rule
        return known

    def _learn_cost(self, key: tuple[str, bytes], plain: Kind, rule: Rule) -> Kind:
        inputs = read_inputs(key[1])
        found = rule.cost(rule.bind(inputs))
        # A trace has a mask's shape but not its values, so the pairs that it allows are unknown.
        cost = found if isinstance(found, Cost) else None
        if cost and max(cost.flops or 0, cost.bytes) > _MAX_AMOUNT:
            raise ValueError("Input Dims are too large to be real")
        kind = self._costed_kinds[key] = replace(plain, cost=cost, dtype=rule.dtype(inputs))
        return kind

    def _learn_runtime_call(self, name: str) -> None:
        idle = _STARTS_NO_WORK.match(name)
        self._runtime_kinds[name] = None if idle else Kind(name, as_label(name, "name") or UNNAMED)

    def _learn_work(self, category: int, name: str) -> Kind:
        if category == _KERNEL:
            kind = Kind(name, *kernel_rule(name)[:2])
        else:
            kind = Kind(name, as_label(name, "name") or UNNAMED)
        self._work_kinds[category, name] = kind
        return kind
