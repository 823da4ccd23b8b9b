"""The one object that stays on an instrumented module, and sees each of its calls.

It is not a hook, and `forward` is not replaced, so a direct call of `forward` goes unseen.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from otel_opscope.engines.interface import (
    CALLBACKS,
    PlainCaller,
    add_upkeep,
    calling_self,
    current_loop,
    end_abandoned,
    fault,
    host_now,
    is_enabled,
    open_step,
)
from otel_opscope.engines.torch.compilation import (
    CALL_SLOT,
    dispatch_modes,
    is_recording,
    is_tracing,
    is_transforming,
    never_compiled,
    set_eval_frame,
    take_callers_module,
)
from otel_opscope.engines.torch.cuda.replay_costs import captured_call
from otel_opscope.engines.torch.doors import WHOLE, Door
from otel_opscope.engines.torch.forwards import (
    CallObserver,
    EncoderPhase,
    Forward,
    InnerForward,
    Signature,
    Stage,
)
from otel_opscope.engines.torch.passes import InstrumentedModel, running_pass
from otel_opscope.engines.torch.step_costs.seen_shapes import SeenShapes


def entry_of(module: object) -> "Entry | None":
    entry = vars(module).get(CALL_SLOT)
    return entry if isinstance(entry, Entry) and entry.module() is module else None


class Entry(PlainCaller):
    """Sits in a module's call slot, and tells an observer of the start and end of each call.

    Copying the module's `__dict__` copies the entry too, so it asks whose call it has got. The C
    recorder counts most calls before they reach `__call__`.
    """

    __slots__ = ("door", "is_root", "signature")
    instrumented: InstrumentedModel
    on_copy: ClassVar[list[Callable[[nn.Module], None]]] = []
    """Each is told of a module whose slot another's entry had taken."""

    def __init__(
        self,
        module: nn.Module,
        instrumented: InstrumentedModel,
        signature: Signature,
        is_root: bool,
        door: Door,
    ) -> None:
        self.module, self.door = weakref.ref(module), door
        self.instrumented, self.signature, self.is_root = instrumented, signature, is_root
        self.inner = vars(module).get(CALL_SLOT)
        """What `Module.compile` put in the slot that we now hold."""
        self.costs = instrumented.learner.costs
        self.probe = None
        """Set during a detailed step, if the module is itself a brick."""
        self.offer_shortcut()

    def offer_shortcut(self) -> None:
        """Lets the C recorder count plain steps by itself, where it can.

        It can if the first tensor says all that there is to count, and no loop will call the
        module.
        """
        is_simple = self.signature.batch_first and not self.signature.may_take_text
        is_simple = is_simple and not (self.instrumented.generates or self.door.kind)
        self.plain_steps = self.instrumented.counted.steps("forward") if is_simple else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as None, for modules whose own `__getstate__` keeps the slot."""
        return type(None), ()

    @never_compiled(nor_callees=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_dynamo_compiling():
            sys.modules["torch._dynamo.comptime"].comptime(take_callers_module)
            return (self.inner or module._call_impl)(*args, **kwargs)
        if (caller := calling_self()) is not module and getattr(caller, CALL_SLOT, None) is self:
            return self.give_way(caller)(*args, **kwargs)
        observer = outer = None
        try:
            # Under a compiled caller, Dynamo would try to compile our bookkeeping too.
            dynamo = set_eval_frame(None)
            try:
                since_ns, outer = host_now(), open_step()
                find = self._observer if self.door is WHOLE else self._observer_of_part
                if observer := find(module):
                    observer.enter(module, args, kwargs, dynamo is not None)
                add_upkeep(since_ns)
            except Exception as error:
                fault(error)
            finally:
                set_eval_frame(dynamo)
            result = (self.probe or self.inner or module._call_impl)(*args, **kwargs)
            if observer:
                _outside_dynamo(observer.leave, result)
        except BaseException as error:
            if observer:
                _outside_dynamo(observer.fail, error)
                _outside_dynamo(end_abandoned, outer, error)
            raise
        return result

    def _observer(self, module: nn.Module) -> CallObserver | None:
        """Chooses what counts this call of the whole model; None if nothing does."""
        if (loop := current_loop.get()) and loop.instrumented is self.instrumented:
            return None if loop.ignores_calls else loop
        if not is_enabled():
            return None
        if is_recording():
            return captured_call(self.instrumented, self.signature, module)
        running = running_pass()
        if running is None or not running.instrumented.includes(self.instrumented, module):
            return Forward(self.instrumented, self.signature)
        # It is a part of the model that is running, and is counted there.
        writes = running.instrumented is self.instrumented and self.signature.generates
        if writes and not self.is_root and running.kind != "decode":
            return InnerForward(running, self.signature)
        return None

    def _observer_of_part(self, module: nn.Module) -> CallObserver | None:
        """Chooses what counts this call of an encoder or another door."""
        if not is_enabled() or is_recording():
            return None
        loop, running = current_loop.get(), running_pass()
        is_inside = running and running.instrumented.includes(self.instrumented, module)
        if self.door.kind and not is_inside:
            return Stage(self.instrumented, self.signature, self.door.kind)
        observer = self._observer(module)
        # Once a loop's steps have begun, the recorder may take calls without us.
        is_always_seen = loop is None or loop.criteria is None
        if self.door.is_encoder and is_always_seen and (loop or is_inside):
            return EncoderPhase(observer)
        return observer

    @never_compiled(nor_callees=True)
    def give_way(self, caller: nn.Module) -> Any:
        """Leaves the slot of a copy that has brought us along, and says what it should run."""
        state = vars(caller)
        if (original := self.module()) is None or vars(original) is not state:
            state[CALL_SLOT] = self.inner
            for notice in self.on_copy:
                _outside_dynamo(notice, caller)
            return state[CALL_SLOT] or caller._call_impl
        return self.inner or caller._call_impl


@never_compiled(nor_callees=True)
def _outside_dynamo(work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except Exception as error:
        fault(error)


Entry.take_calls("_call_impl", Tensor, (dispatch_modes, is_transforming, is_tracing))
for _callback in (*CALLBACKS, SeenShapes.__missing__):
    if hasattr(_callback, "__code__"):
        never_compiled(nor_callees=True)(_callback)
