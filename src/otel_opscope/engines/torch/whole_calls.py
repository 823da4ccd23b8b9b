"""Makes one request of a method that does a whole job, as a pipeline's `__call__` does.

The methods that it calls before and after the model are its phases. What is left of its time is one
more phase, so that they add up to the time for which it worked.

Dynamo may trace the wrappers, so they guard themselves. Cloudpickle may copy them, with a class of
the user's, to a machine that lacks this package, so they reach our code only through `_LeftBehind`.
"""

import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction, unwrap
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.compiler import is_compiling

from otel_opscope.data.rows import MODEL_PHASE, POSTPROCESS
from otel_opscope.engines.handover import find_request
from otel_opscope.engines.interface import (
    Host,
    Model,
    Request,
    add_upkeep,
    current_request,
    fault,
    guarded,
    host_now,
    is_enabled,
    now,
    patch_lock,
)
from otel_opscope.engines.torch import models
from otel_opscope.engines.torch.compilation import CALL_SLOT, never_compiled
from otel_opscope.engines.torch.entry import entry_of
from otel_opscope.engines.torch.first_call_hook import FirstCallHook
from otel_opscope.engines.torch.naming import name_of, outermost_holder
from otel_opscope.engines.torch.parallel import is_follower
from otel_opscope.engines.torch.tensors import child_or_self

Method = Callable[..., Any]
_outermost: ContextVar["WholeCall | None"] = ContextVar("opscope_whole_call", default=None)
_wrappers: WeakSet[Method] = WeakSet()
# A program may make classes without end, so no `Patch` holds those: these are their wrapped names.
_passing_classes: WeakKeyDictionary[type, set[str]] = WeakKeyDictionary()


class WholeCall:
    """One call of such a method. A subclass says whose request it is."""

    rest: str | None = MODEL_PHASE
    """The phase that gets the time which no other has. None if the method has no phases."""
    ends_with_postprocess = False
    """Whether all that follows its last step is post-processing, and no wait for a device."""
    request: Request | None = None
    ends_request = is_in_phase = _is_outermost = False
    phase_start_ns = _start_ns = _phases_ns = _phase_end_ns = 0

    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Calls `serve`, unless the call is not to be counted."""

    def close(self, result: object, error: BaseException | None) -> BaseException | None:
        """Hears that the method has returned or raised, and gives the error to end its request
        with.
        """
        return error

    def serve(self, model: Model, operation: str) -> None:
        self.request, self.ends_request = find_request(model, operation)

    @never_compiled(nor_callees=True)
    def begin(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        since_ns, self._outer_request = host_now(), current_request.get()
        try:
            if is_enabled():
                self.open(owner, args, kwargs)
        except Exception as error:
            fault(error)
        if self.request:
            current_request.set(self.request)
            outer = _outermost.get()  # a task may have copied one that has ended
            if self.rest and not (outer and outer.request):
                self._is_outermost, self._start_ns = True, now()
                _outermost.set(self)
        add_upkeep(since_ns)

    @never_compiled(nor_callees=True)
    def end(self, result: object, error: BaseException | None) -> None:
        """Ends the call and its request. After an interrupt, this may be called a second time."""
        if (request := self.request) is None:
            return
        since_ns = host_now()
        try:
            try:
                if self._is_outermost:
                    _outermost.set(None)
                    self._is_outermost = False
                    self._add_last_phases(request, error is None)
                error = self.close(result, error)
            finally:
                current_request.set(self._outer_request)
                if self.ends_request:
                    request.end(error)
        except Exception as failure:
            fault(failure)
        self.request = None
        add_upkeep(since_ns)

    @never_compiled(nor_callees=True)
    def end_phase(self, name: str, start_ns: int) -> None:
        since_ns, end_ns, self.is_in_phase = host_now(), now(), False
        try:
            if request := self.request:
                request.add_phase(name, start_ns, end_ns, has_span=name != MODEL_PHASE)
                self._phases_ns, self._phase_end_ns = self._phases_ns + end_ns - start_ns, end_ns
        except Exception as error:
            fault(error)
        add_upkeep(since_ns)

    def _add_last_phases(self, request: Request, has_returned: bool) -> None:
        last_ns = request.last_end_ns or 0
        if self.ends_with_postprocess and has_returned and last_ns > self._start_ns:
            self.end_phase(POSTPROCESS, max(last_ns, self._phase_end_ns))
        request.add_phase(self.rest or "", self._start_ns + self._phases_ns, now(), has_span=False)


class _LeftBehind(functools.partial[Any]):
    """Pickles as None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def as_request(kind: type[WholeCall]) -> Callable[[Method], Method]:
    """Makes a decorator under which each call of a method is one `kind` of whole call."""
    new_call: Method | None = _LeftBehind(kind)

    def wrap(original: Method) -> Method:
        def whole_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or new_call is None:
                return original(self, *args, **kwargs)
            call = new_call()
            try:
                call.begin(self, args, kwargs)
                result = original(self, *args, **kwargs)
                call.end(result, None)
            except BaseException as error:
                call.end(None, error)
                raise
            return result

        return original if _is(isgeneratorfunction, original) else whole_call

    return wrap


def as_phase(name: str) -> Callable[[Method], Method]:
    """Makes a decorator under which a method is timed as a phase of the open whole call."""
    begin: Method | None = _LeftBehind(_call_between_phases)

    def wrap(original: Method) -> Method:
        def phase(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or begin is None or (call := begin()) is None:
                return original(self, *args, **kwargs)
            try:
                call.is_in_phase = True
                return original(self, *args, **kwargs)
            finally:
                call.end_phase(name, call.phase_start_ns)

        return phase

    def wrap_generator(original: Method) -> Method:
        def phase(self: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
            items = original(self, *args, **kwargs)
            while True:
                try:
                    item = take_next(items)
                except StopIteration:
                    return
                yield item

        take_next = wrap(next)
        return phase

    return lambda each: wrap_generator(each) if isgeneratorfunction(each) else wrap(each)


@never_compiled(nor_callees=True)
def _call_between_phases() -> WholeCall | None:
    """The open whole call, unless it is in a phase already.

    One phase may call another, as an override calls its base. The outer one has the time.
    """
    if (call := _outermost.get()) is None or call.is_in_phase:
        return None
    call.phase_start_ns = now()
    return call


def _is(check: Callable[[Method], bool], method: Method) -> bool:
    return check(method) or check(unwrap(method))


def wrap_method(host: Host, kind: type, name: str, wrap: Callable[[Method], Method]) -> None:
    """Wraps a method once, in the class that defines it. One that is `async` is left alone."""
    with patch_lock():
        owner = next((each for each in kind.__mro__ if name in vars(each)), object)
        method = vars(owner).get(name)
        if type(method) is not FunctionType or method in _wrappers:
            return
        if method.__globals__.get("__name__") == __name__:  # a wrapper that has been pickled
            method = vars(method)["__wrapped__"]
        is_async = _is(iscoroutinefunction, method) or _is(isasyncgenfunction, method)
        if is_async or (wrapper := wrap(method)) is method:
            return
        _wrappers.add(functools.update_wrapper(wrapper, method))
        if owner.__module__ == "__main__" or "<locals>" in owner.__qualname__:
            models.adapt_once("passing classes", lambda each: each.on_undo(_unwrap_passing_classes))
            _passing_classes.setdefault(owner, set()).add(name)
            setattr(owner, name, wrapper)
        else:
            host.replace(owner, name, wrapper)


def _unwrap_passing_classes() -> None:
    while _passing_classes:
        owner, names = _passing_classes.popitem()
        for name in names:
            if (method := vars(owner).get(name)) in _wrappers:
                setattr(owner, name, vars(method)["__wrapped__"])


def wrap_subclasses(host: Host, base: type, wraps: dict[str, Callable[[Method], Method]]) -> None:
    """Wraps these methods in a class and all that derive from it, now or later."""

    def adapt(kind: type) -> None:
        for name, wrap in wraps.items():
            wrap_method(host, kind, name, wrap)

    def adapt_new(kind: Any, /, **options: Any) -> None:
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**options)  # type: ignore[arg-type]
        with guarded:
            adapt(kind)

    own, kinds = vars(base).get("__init_subclass__"), [base]
    host.replace(base, "__init_subclass__", classmethod(adapt_new))
    for kind in kinds:  # grows as it is read
        adapt(kind)
        kinds += kind.__subclasses__()


def is_timed(model: Any) -> bool:
    """Whether the model is instrumented, or will be at its first call."""
    if not isinstance(model, nn.Module):
        return False
    model = child_or_self(model, "_orig_mod")
    if entry_of(model):
        return True
    is_awaited = FirstCallHook.on_first_call and type(vars(model).get(CALL_SLOT)) is FirstCallHook
    return bool(
        is_awaited and next(model.parameters(), None) is not None and not is_follower(model)
    )


def counted_as(model: Any) -> Model | None:
    """What a model's steps are counted under; None if it is not timed.

    It does not instrument the model, since only the first call shows which of its parts to watch.
    """
    if isinstance(model, nn.Module):
        model = child_or_self(model, "_orig_mod")
        if entry := entry_of(model):
            return entry.instrumented.counted
    return (
        Host.model(name_of(outermost_holder(model), looks_inside=True)) if is_timed(model) else None
    )
