"""Asks our library for detailed steps, and turns their graphs into bricks and step costs.

The governor chooses a step only after it has run. So its weight is owed, the library is asked to
detail the next step of that kind, and that one pays. While the governor chooses often, as at the
start, the library has a standing order, so that a short run has bricks too.

Ops on a GPU are not timed, since that would slow them, but their graph still gives the step's cost.
A model that is split between devices has no floor. Nor has a step past a sliding window, if the
graph does not show which layers have one, as under `--swa-full`. Quantised products have the dtype
`int8`, for which no CPU's peak is measured, so bytes alone give their floors: right for decoding,
and far too low for a long prompt.
"""

import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from otel_opscope.data.vocabulary import identify_brick
from otel_opscope.engines.interface import Op, Step, StepCosts, Timer, drop, op_timer
from otel_opscope.engines.llama_cpp import ring
from otel_opscope.ops.ggml_graph import Graph, NamedOp, OpCost
from otel_opscope.ops.step_cost import Work

_OFTEN, _STANDING_STEPS = 8, 256
_KEPT_GRAPHS = 8
_UNATTRIBUTED = Op("Unattributed", dtype="float32")
_SAMPLING = Op("Sampling", dtype="float32")


class _Call(NamedTuple):
    """Ops that are shown as one, because they were timed as one or belong to one layer."""

    start_at: int
    end_at: int
    """Where its times are among the graph's stamps."""
    timer: Timer | None
    """None if its cost depends on the step."""
    op: Op
    named: NamedOp


class _Layout:
    """A graph's calls and costs, which are worked out once and kept while its shapes stay."""

    def __init__(self, description: bytes) -> None:
        nodes = ring.read_nodes(description)
        self.graph = graph = Graph([node for node, _, _ in nodes])
        products = [
            (op, place) for op, (_, place, _) in zip(graph.ops, nodes, strict=True) if op.shape
        ]
        self.dtypes = {op.dtype for op, _ in products}
        self.places = {max(place, ring.ON_BLAS) for _, place in products}
        self.costs = [graph.linear_cost(with_logits=each) for each in (False, True)]
        self.calls: list[_Call] = []
        first, timed = 0, []
        for at, (_, place, is_timed) in enumerate(nodes):
            timed += [at] * is_timed
            if is_timed and not (at + 1 < len(nodes) and graph.ops[at + 1].finishes_last):
                named = _joined(graph.ops[first : at + 1])
                dtype = "float32" if place == ring.ON_BLAS else named.dtype
                op, cost = Op(named.brick, named.category, named.module, dtype), named.cost
                timer = None
                if not (cost and (named.cache_rows or cost.expert_bytes)):
                    timer = op_timer(op, cost and (cost.flops, cost.bytes, named.shape))
                self.calls.append(_Call(3 * timed[0], 3 * at + 1, timer, op, named))
                first, timed = at + 1, []


def _joined(ops: Sequence[NamedOp]) -> NamedOp:
    """Names and costs several ops that share one time."""
    if len(ops) == 1:
        return ops[0]
    costs = [op.cost for op in ops if op.cost]
    cost = OpCost(*map(sum, zip(*costs, strict=True))) if len(costs) == len(ops) else None
    if sum(not op.finishes_last for op in ops) == 1:
        return ops[-1]._replace(cost=cost)
    bricks = {op.brick for op in ops}  # BLAS has run several products in one go
    if bricks == {"GateProjection", "UpProjection"}:
        bricks = {"GateUpProjection"}
    layer = (ops[0].module or "").rpartition(".")[0] or None
    brick = identify_brick(bricks.pop() if len(bricks) == 1 else "Linear")
    return NamedOp(*brick, layer, cost, cache_rows=max(op.cache_rows for op in ops))


class Details:
    """One context's detailed steps: those that are owed, and what their graphs have taught us."""

    def __init__(self, window: int, knows_pairs: bool) -> None:
        self._window, self._knows_pairs = window, knows_pairs
        self._layout = lru_cache(_KEPT_GRAPHS)(_Layout)
        self._costs = StepCosts(), StepCosts()  # of steps without logits, and with
        self._learnt_from: _Layout | None = None
        self._knows_windows = False
        self._owed: dict[str, int] = {}
        self._latest: dict[str, tuple[int, int]] = {}
        """For each kind: the last weight that was chosen, and whether its steps have a prompt."""
        self.times_ops = True
        self.spent_ns = 0
        """Of this thread's CPU time, what has been charged to steps."""

    def plan(self, step: Step, kind: str, has_prompt: int) -> None:
        """Notes the weight that the governor gives this step, for a later one to pay."""
        if self.times_ops and (weight := step.plan()):
            self._owed[kind] = self._owed.get(kind, 0) + weight
            self._latest[kind] = weight, has_prompt
        step.weight = 0

    def charge(self, step: Step, work: Work) -> None:
        """Gives a step its FLOPs, bytes and floor, from the latest graph."""
        self._costs[work.logit_rows > 0].charge(step, work if self._is_known(work) else None)

    def add(
        self,
        step: Step,
        kind: str,
        work: Work,
        detailing: int,
        graphs: list[bytes],
        samplings: Sequence[int],
        wall_ns: int,
    ) -> None:
        """Takes a step that the library has detailed. `samplings` are durations, at its end."""
        is_wanted = self._owed.get(kind) and detailing == ring.TIMED
        if not (is_wanted or self._learnt_from is None or not self._costs[1].is_linear):
            if self._owed.get(kind) and self.times_ops:
                drop("step_detail", "unreadable")
            return
        since_ns, timed_ns, weight = (
            time.thread_time_ns(),
            0,
            self._owed.pop(kind) if is_wanted else 0,
        )
        for event in graphs:
            device, stamps, description = ring.split_graph(event)
            self._learn(layout := self._layout(description), device)
            if weight:
                timed_ns += self._add_ops(layout, stamps, work, weight)
        if weight and graphs:
            step.weight, start_ns = weight, step.start_ns + wall_ns - sum(samplings)
            logits = (0, 4 * layout.graph.vocabulary, None) if layout.graph.vocabulary else None
            for ns in samplings:
                op_timer(_SAMPLING, logits)._add_timed(weight, start_ns, ns)
                start_ns += ns
            # Most of the rest goes to building the graph, which comes first.
            rest_ns = max(0, wall_ns - step.overhead_ns - timed_ns - sum(samplings))
            op_timer(_UNATTRIBUTED)._add_timed(weight, step.start_ns, rest_ns)
        step.detail_ns = time.thread_time_ns() - since_ns
        self.spent_ns += step.detail_ns

    def orders(self) -> Iterable[tuple[int, int, int]]:
        """For steps without a prompt and with one: how many to detail, and one in how many."""
        if not self.times_ops:  # but graphs still give a step's cost
            return [
                (each, int(not self._costs[1].is_linear and not self._learnt_from), 1)
                for each in (0, 1)
            ]
        wanted: dict[int, tuple[int, int]] = {}
        for kind, (weight, has_prompt) in self._latest.items():
            order = (
                (_STANDING_STEPS, -weight) if weight <= _OFTEN else (int(kind in self._owed), -1)
            )
            wanted[has_prompt] = max(order, wanted.get(has_prompt, order))
        return [(has_prompt, steps, -gap) for has_prompt, (steps, gap) in wanted.items()]

    def _is_known(self, work: Work) -> bool:
        """Whether we can tell how many keys each layer's attention reads."""
        is_plain = (
            self._knows_windows
            or not self._window
            or (work.window_keys == work.keys and work.window_pairs == work.pairs)
        )
        return self._knows_pairs and is_plain

    def _learn(self, layout: _Layout, device: str) -> None:
        if layout is self._learnt_from:
            return
        self._knows_windows = layout.graph.window_rows is not None
        self.times_ops &= not device
        place = (device or "cpu") if len(layout.places) == 1 else None
        for costs, learnt in zip(self._costs, layout.costs, strict=True):
            if learnt:
                costs.set_linear(learnt.flops, learnt.bytes, self._window)
                costs.run_on(place, layout.dtypes | {"float16"} if device else layout.dtypes)
        if layout.graph.logit_rows:
            self._learnt_from = layout

    def _add_ops(self, layout: _Layout, stamps: list[int], work: Work, weight: int) -> int:
        """Counts one graph's ops, and returns their time. Micro-batches share the attention."""
        total_ns, share = 0, layout.graph.positions / work.positions
        is_known, window_rows = self._is_known(work), layout.graph.window_rows
        for start_at, end_at, timer, op, named in layout.calls:
            if timer is None and (cost := named.cost):
                is_windowed = named.cache_rows == window_rows
                pairs, keys = work[3:5] if is_windowed else work[1:3]
                experts = stamps[start_at + 2]
                flops = cost.flops + round(share * pairs * cost.pair_flops)
                moved = cost.bytes + experts * cost.expert_bytes
                moved += round(share * (pairs * cost.pair_bytes + keys * cost.key_bytes))
                is_costed = is_known if named.cache_rows else experts
                timer = op_timer(op, (flops, moved, named.shape) if is_costed else None)
            assert timer
            start_ns = stamps[start_at]
            total_ns += (ns := stamps[end_at] - start_ns)
            timer._add_timed(weight, start_ns, ns)
        return total_ns
