"""Puts probes on a model's modules for the length of a detailed step.

Between such steps nothing of ours runs in its submodules, and we hold no strong reference to one.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import (
    MethodProbe,
    Probe,
    Timer,
    fingerprint,
    guarded,
    patch_lock,
    swap_probes,
)
from otel_opscope.engines.torch.compilation import (
    CALL_SLOT,
    is_compiled,
    is_scripted,
    never_compiled,
)
from otel_opscope.engines.torch.compiled.passes import costing_of_compiled, probes_of_graphs
from otel_opscope.engines.torch.cuda.call_costs import function_marked, module_marking
from otel_opscope.engines.torch.eager import dispatcher
from otel_opscope.engines.torch.eager.aten_costs import ATEN_OPS
from otel_opscope.engines.torch.eager.attention_costs import AttentionCosts
from otel_opscope.engines.torch.eager.costing import (
    Costing,
    function_costing,
    host_timer,
    module_costing,
    natively,
    thunk_timer,
)
from otel_opscope.engines.torch.eager.functions import BRICKS, Shared, shared_functions
from otel_opscope.engines.torch.eager.inline_ops import Around, Surroundings, or_by_its_parts
from otel_opscope.engines.torch.eager.layers import EXPERTS, LINEAR, MULTIHEAD, Role
from otel_opscope.engines.torch.eager.roles import Found, Roles
from otel_opscope.engines.torch.tensors import own_parameters

_ABSENT: Any = object()

_WATCHED = ("_parameters", "_modules", "forward", "training", CALL_SLOT)
# With no formula of their own, these still are one brick, whatever ops they call.
_WHOLE = ("FusedAttention", "MoeExperts", "Adapter", "TransformerEncoderLayer")
_is_cpu, _dtype = attrgetter("is_cpu"), attrgetter("dtype")

if hasattr(Probe.__call__, "__code__"):
    never_compiled(nor_callees=False)(Probe.__call__)


class _Parts(NamedTuple):
    """A model's modules, held weakly."""

    ids: frozenset[int]
    each: tuple[weakref.ref[nn.Module], ...]
    with_calls: list[weakref.ref[nn.Module]]
    """Those whose call slot holds something."""
    kinds: list[Any]

    def fingerprint(self) -> list[object]:
        """Gathers all that a plan depends on. It is taken before each detailed step."""
        identities, weights = fingerprint(self.each, _WATCHED)
        return [
            identities,
            [(part := each()) is not None and is_compiled(part) for each in self.with_calls],
            [type(kind.forward) is FunctionType and id(kind.forward) for kind in self.kinds],
            all(map(_is_cpu, weights[:: -1 - len(weights) // 64])),  # layers move whole
            list(map(_dtype, weights[:4])),
        ]


class _Survey(NamedTuple):
    """What a plan was made for."""

    parts: _Parts
    fingerprint: list[object]
    asked: tuple[bool, bool]
    on_host: bool
    dtype: object
    has_compiled: bool


class _Planned(NamedTuple):
    """What the probe of one module is made from."""

    module: weakref.ref[nn.Module]
    timer: Timer
    costing: Costing | None
    marking: Callable[[Callable[..., Any], Any], Callable[..., Any]] | None


class _ProbeSet(NamedTuple):
    """The probes for a model's modules and functions."""

    modules: list[_Planned]
    probes: tuple[MethodProbe, ...]
    """One for each, if its slot is empty, as nearly all are."""
    functions: dict[Shared, Callable[..., Any]]


@dataclass(frozen=True)
class Plan:
    """Holds a model's probes, made once and used until the model changes.

    If any weight or the first input is off the CPU, they time thunks: the host only issues ops.
    """

    survey: _Survey
    unattributed: Timer
    sampling: Timer
    attention: AttentionCosts
    quiet: _ProbeSet
    listening: _ProbeSet
    """For a pass whose inline ops are heard of. These are a little slower."""
    surroundings: Surroundings | None
    """None if its inline ops cannot be heard of."""
    roles: list[tuple[weakref.ref[nn.Module], tuple[str, Role | None]]]
    costed: frozenset[Timer]
    """Those of the layers that have a formula, which covers all that they call."""
    quiet_kinds: set[str] = field(default_factory=set)
    """The kinds of step in which it has been found to have none."""

    @property
    def functions(self) -> dict[Shared, Callable[..., Any]]:
        return self.quiet.functions

    def current_roles(self, is_held: bool) -> Found | None:
        """The roles of all the model's modules; None if some are compiled or have changed."""
        # A plan that is held has just been checked, and its own probes now change the fingerprint.
        is_current = is_held or self.survey.parts.fingerprint() == self.survey.fingerprint
        if self.survey.has_compiled or not is_current:
            return None
        return {module: role for each, role in self.roles if (module := each()) is not None}


class Probes:
    """Places and removes one model's probes. Threads that detail steps at once share them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._holders = 0
        self._placed: list[tuple[Any, MethodProbe, object]] = []
        self._in_place: tuple[MethodProbe, ...] = ()
        self.plan: Plan | None = None
        self.is_listening = False
        """Which of the plan's sets is in place."""

    def prepare(self) -> None:
        """Makes the first plan. Call it once nothing more of ours will go on or off the model."""
        with patch_lock(), guarded:  # if this fails, each detailed step tries again
            if self.plan is None:
                self._refresh(inputs_on_host=True, may_share=True)

    def hold(self, *, inputs_on_host: bool, may_share: bool, quiet_in: str = "") -> Plan | None:
        """Puts the probes in place until `release`.

        `quiet_in` is the kind of step, if a pass of that kind with no inline ops may stand for all.
        """
        with patch_lock():
            if not self._holders:
                self._refresh(inputs_on_host, may_share)
                self._place(quiet_in)
            self._holders += self.plan is not None
            return self.plan

    def includes(self, module: nn.Module) -> bool:
        return self.plan is not None and id(module) in self.plan.survey.parts.ids

    def release(self) -> None:
        with patch_lock():
            self._holders -= 1
            if not self._holders:
                self._remove()

    def _refresh(self, inputs_on_host: bool, may_share: bool) -> None:
        if (model := self._model()) is None:
            return
        plan, asked = self.plan, (inputs_on_host, may_share)
        if (
            plan
            and plan.survey.asked == asked
            and not any(each.is_stale for each in plan.functions)
            and plan.survey.parts.fingerprint() == plan.survey.fingerprint
        ):
            return
        self.plan = _make_plan(model, _survey(model, *asked))

    def _place(self, quiet_in: str) -> None:
        if (plan := self.plan) is None:
            return
        plan.attention.forget_mask()
        self.is_listening = plan.surroundings is not None and quiet_in not in plan.quiet_kinds
        modules, self._in_place, _ = plan.listening if self.is_listening else plan.quiet
        placed = self._placed
        for at in swap_probes(self._in_place, True):
            reference, timer, costing, marking = modules[at]
            probe = self._in_place[at]
            if (module := reference()) is None:
                continue
            slots = module.__dict__
            earlier = slots.get(CALL_SLOT, _ABSENT)
            if earlier is None or earlier is _ABSENT:
                slots[CALL_SLOT] = probe
            elif isinstance(earlier, MethodProbe):  # shared with a model that is being detailed
                continue
            elif hasattr(earlier, "probe"):  # an entry, which stays in its slot
                earlier.probe = probe = _probe(reference, timer, costing, marking, earlier.inner)
            else:
                slots[CALL_SLOT] = probe = _probe(reference, timer, costing, marking, earlier)
            placed.append((slots, probe, earlier))

    def _remove(self) -> None:
        for slots, probe, earlier in self._placed:
            if earlier is not None and hasattr(earlier, "probe"):
                earlier.probe = None
            elif slots.get(CALL_SLOT) is probe:
                if earlier is _ABSENT:
                    del slots[CALL_SLOT]
                else:
                    slots[CALL_SLOT] = earlier
        self._placed.clear()
        swap_probes(self._in_place, False)
        self._in_place = ()


def _probe(
    module: weakref.ref[nn.Module],
    timer: Timer,
    costing: Costing | None,
    marking: Any,
    compiled: Callable[..., Any] | None = None,
) -> MethodProbe:
    target = partial(_target, compiled, marking) if compiled or marking else "_call_impl"
    return MethodProbe(timer, target, costing, module, CALL_SLOT)


@never_compiled(nor_callees=True)
def _target(compiled: Any, marking: Any, module: nn.Module) -> Any:
    target = compiled or module._call_impl
    return marking(target, module) if marking else target


def _survey(model: nn.Module, on_host: bool, may_share: bool) -> _Survey:
    found, waiting = {}, [model]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += module._modules.values()
    parts = list(found.values())
    weights = [each for part in parts for each in part._parameters.values() if each is not None]
    known = _Parts(
        frozenset(found),
        tuple(map(weakref.ref, parts)),
        [weakref.ref(part) for part in parts if vars(part).get(CALL_SLOT) is not None],
        list({type(part) for part in parts if not is_scripted(part)}),
    )
    return _Survey(
        known,
        known.fingerprint(),
        (on_host, may_share),
        on_host and all(map(_is_cpu, weights)),
        next((weight.dtype for weight in weights if weight.is_floating_point()), None),
        any(map(is_compiled, parts)),
    )


def _make_plan(model: nn.Module, survey: _Survey) -> Plan:
    def timer(role: Role, path: str | None = None) -> Timer:
        if survey.on_host:
            return host_timer(role, path, survey.dtype, None)
        return thunk_timer(role, path)

    # Compiled code guards on the functions that it inlined, and would compile again.
    shares = survey.asked[1] and not survey.has_compiled
    roles = Roles(model, times_attention=shares)
    if shares and roles.calls_compiled_code:
        shares, roles = False, Roles(model, times_attention=False)
    attention = AttentionCosts(roles.groups_by_width)
    whole = timer(Role("Unattributed")), timer(Role("Sampling"))
    modules, heard, around, products = [], [], {whole[0]: Around.BLOCK}, {}
    costed = []
    for module, (path, role) in roles.found.items():
        if role is None:
            continue
        shown = as_label(path, "module") or None
        planned = _Planned(weakref.ref(module), timer(role, shown), None, None)
        if not survey.on_host:
            modules.append(planned._replace(marking=module_marking(module, role, shown)))
            continue
        if is_compiled(module) and not is_scripted(module):
            modules.append(planned := planned._replace(costing=costing_of_compiled(shown)))
            heard.append(planned._replace(marking=_unheard))
            continue
        costing = module_costing(module, role, shown)
        modules.append(planned := planned._replace(costing=natively(costing, role)))
        costed += [planned.timer] if costing else []
        around[planned.timer] = _around(module, role)
        if _needs_no_listening(module, role):
            planned = planned._replace(marking=_unheard)
        elif around[planned.timer] is not Around.BLOCK:
            planned = planned._replace(costing=or_by_its_parts(costing, role, shown))
        heard.append(planned)
        if role.op == LINEAR.op:
            products.update(dict.fromkeys(map(id, own_parameters(module)), (role, shown)))
    functions: dict[Shared, Callable[..., Any]] = {}
    unheard: dict[Shared, Callable[..., Any]] = {}
    for shared in shared_functions(roles.callers) if shares else ():
        role = Role(BRICKS[shared.use])
        costing = function_costing(shared.use, role, attention) if survey.on_host else None
        target = shared.original
        if not survey.on_host:
            target = function_marked(target, shared.use, roles.groups_by_width)
        functions[shared] = Probe(timer(role), target, costing, None)
        unheard[shared] = Probe(timer(role), _unheard(target, None), costing, None)
    with guarded:
        graphs = probes_of_graphs(roles.found) if shares and survey.on_host else {}
        functions, unheard = functions | graphs, unheard | graphs
    surroundings = None
    with guarded:  # without it, layers still are bricks
        if survey.on_host:
            dispatcher.register(ATEN_OPS)
            surroundings = Surroundings(around, products, attention, whole[0])
    quiet, listening = (
        _ProbeSet(planned, tuple(_probe(*each) for each in planned), shims)
        for planned, shims in ((modules, functions), (heard, unheard))
    )
    found = [(weakref.ref(module), role) for module, role in roles.found.items()]
    return Plan(survey, *whole, attention, quiet, listening, surroundings, found, frozenset(costed))


def _is_torchs(module: nn.Module) -> bool:
    return str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")


def _around(module: nn.Module, role: Role) -> Around:
    if role.op or role.brick in _WHOLE:
        return Around.WHOLE
    return Around.ONE_OP if _is_torchs(module) and not module._modules else Around.BLOCK


def _needs_no_listening(module: nn.Module, role: Role) -> bool:
    """Whether the ops inside a layer may go unheard.

    Main ops in code that is not torch's own may turn out not to fit their formula.
    """
    if role.op in (LINEAR.op, EXPERTS.op, "aten::convolution", "aten::embedding"):
        return _is_torchs(module)
    return (
        bool(role.op) or role == MULTIHEAD or role.brick == "RopeEmbedding" or is_scripted(module)
    )


def _unheard(target: Callable[..., Any], _: object) -> Callable[..., Any]:
    return partial(dispatcher.unheard, target)
