"""Instruments a torch model, and undoes that exactly.

The model and its doors get an `Entry`, and other submodules an empty slot. What is patched outside
the model stays for as long as any model is instrumented.
"""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from otel_opscope.engines import handover
from otel_opscope.engines.interface import Host, MethodProbe, guarded, patch_lock
from otel_opscope.engines.torch import cuda
from otel_opscope.engines.torch.compilation import CALL_SLOT
from otel_opscope.engines.torch.config_checks import notice_waste
from otel_opscope.engines.torch.doors import WHOLE, Door, doors_of
from otel_opscope.engines.torch.entry import Entry, entry_of
from otel_opscope.engines.torch.first_call_hook import FirstCallHook, remove_hook
from otel_opscope.engines.torch.forwards import Signature
from otel_opscope.engines.torch.naming import name_of
from otel_opscope.engines.torch.passes import InstrumentedModel, can_generate
from otel_opscope.engines.torch.shared_dict_keys import add_slots, remove_slots

# What we have changed outside the models, by purpose. Undone when the last model is, unless an
# engine that is still finding models needs it.
_adapted: dict[str, Host] = {}
_finders: set[Host] = set()


def instrument(model: nn.Module, name: str | None, *, finds_wrappers: bool = True) -> None:
    """Starts timing a model, or renames one that is timed already.

    `finds_wrappers` searches the heap for what `torch.compile` has already made of the model. A
    model with forward hooks that compiled code has inlined compiles once more.
    """
    root = _uncompiled(model)
    with patch_lock():
        entry = entry_of(root)
        if entry and entry.is_root:
            entry.instrumented.rename(name or entry.instrumented.name)
            for _, held in _entries(entry.instrumented):
                held.offer_shortcut()
        else:
            instrumented = InstrumentedModel(root, name or name_of(root))
            adapt_torch()
            _attach(root, instrumented, is_root=True)
            for part, door in doors_of(root).items():
                _attach(part, instrumented, door)
            add_slots(root.modules())
            notice_waste(instrumented.counted, root, running=False)
        # `torch.compile` inlines one of torch's own classes, so only its wrapper sees the calls.
        if str(getattr(type(root).forward, "__module__", "")).startswith("torch."):
            adapt_once("torch.compile", _notice_wrappers)
            given = [model] if vars(model).get("_modules", {}).get("_orig_mod") is root else []
            for wrapper in _wrappers_of(root) if finds_wrappers else given:
                _attach_wrapper(wrapper, root)
        for part in model.modules():  # last, so that another thread's first call waits for us
            remove_hook(part)
        if entry := entry_of(root):
            entry.instrumented.probes.prepare()


def generates(model: nn.Module) -> bool:
    return any(map(can_generate, model.modules()))


def uninstrument(model: nn.Module) -> None:
    with patch_lock():
        entry = entry_of(_uncompiled(model))
        # An inner model may outlive its root, as after PEFT's `merge_and_unload`.
        if entry is None or not (entry.is_root or entry.signature.generates):
            return
        for module, held in _entries(entry.instrumented):
            del vars(module)[CALL_SLOT]
            if held.inner:
                vars(module)[CALL_SLOT] = held.inner
        remove_slots(_uncompiled(model).modules())
        InstrumentedModel.everything.discard(entry.instrumented)
        _release_libraries()


def add_door(root: nn.Module, part: nn.Module) -> None:
    """Makes each call of this part that comes from outside any step a step of the whole model."""
    if (entry := entry_of(root)) and entry_of(part) is None:
        _attach(part, entry.instrumented)


def host_for(purpose: str) -> Host:
    """The holder of our patches for one purpose. They last while any model is instrumented."""
    with patch_lock():
        return _adapted.get(purpose) or _adapted.setdefault(purpose, Host(purpose))


def adapt_once(purpose: str, install: Callable[[Host], None]) -> None:
    with patch_lock():
        if purpose not in _adapted:
            install(host_for(purpose))


def adapt_torch() -> None:
    adapt_once("torch", _keep_entries)
    adapt_once("threads", handover.install)


def keep_adapted(finder: Host, adapt: Callable[[], None]) -> None:
    """Adapts now, and keeps it so until `finder` is undone, though there may be no model yet."""
    with patch_lock():
        _finders.add(finder)
        finder.on_undo(_release_libraries)
        finder.on_undo(lambda: _finders.discard(finder))
        adapt()


def _entries(instrumented: InstrumentedModel) -> Iterator[tuple[nn.Module, Entry]]:
    for reference in instrumented.modules:
        module = reference()
        if module is not None and (held := entry_of(module)) and held.instrumented is instrumented:
            yield module, held


def _release_libraries() -> None:
    while _adapted and not (InstrumentedModel.everything or _finders):
        _adapted.popitem()[1].undo()


def _instrument_again(module: nn.Module) -> None:
    """Gives a new entry to a model whose `__dict__` was overwritten, as in a swap of weights."""
    for earlier in list(InstrumentedModel.everything):
        if earlier.model() is module:
            instrument(module, earlier.name)
            InstrumentedModel.everything.discard(earlier)


Entry.on_copy.append(_instrument_again)


def _attach(
    module: nn.Module, instrumented: InstrumentedModel, door: Door = WHOLE, *, is_root: bool = False
) -> None:
    earlier = entry_of(module)
    if earlier and earlier.is_root:
        return
    entry = Entry(module, instrumented, Signature(_uncompiled(module)), is_root, door)
    if earlier:
        entry.inner = earlier.inner
    elif isinstance(entry.inner, MethodProbe):  # it is part of a model that is being detailed
        entry.inner = None
    elif isinstance(entry.inner, (Entry, FirstCallHook)):
        entry.inner = entry.inner.inner
    vars(module)[CALL_SLOT] = entry
    instrumented.modules = [
        *(each for each in instrumented.modules if each() is not None),
        entry.module,
    ]


def _is_wrapper(module: object) -> bool:
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return dynamo is not None and issubclass(type(module), dynamo.OptimizedModule)


def _uncompiled(model: nn.Module) -> nn.Module:
    while _is_wrapper(model):
        model = model._orig_mod
    return model


def _wrappers_of(root: nn.Module) -> list[nn.Module]:
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return []
    wrapper_type = dynamo.OptimizedModule
    wrappers = [each for each in gc.get_objects() if type(each) is wrapper_type]
    return [each for each in wrappers if vars(each).get("_modules", {}).get("_orig_mod") is root]


def _attach_wrapper(wrapper: nn.Module, root: nn.Module) -> None:
    if entry := entry_of(root):
        _attach(wrapper, entry.instrumented)


def _keep_entries(host: Host) -> None:
    """Patches `nn.Module`'s methods that would overwrite or copy an entry, and watches CUDA."""
    compile_in_place, replicate = nn.Module.compile, nn.Module._replicate_for_data_parallel

    @functools.wraps(compile_in_place)
    def compile_keeping_entry(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entry = entry_of(self)
        result = compile_in_place(self, *args, **kwargs)
        if entry and entry_of(self) is None:
            entry.inner, vars(self)[CALL_SLOT] = vars(self).get(CALL_SLOT), entry
        return result

    @functools.wraps(replicate)
    def replicate_without_us(self: nn.Module) -> nn.Module:
        """A replica copies the slot, and is made anew for every call."""
        replica = replicate(self)
        if isinstance(vars(replica).get(CALL_SLOT), (Entry, MethodProbe)):
            del vars(replica)[CALL_SLOT]
        return replica

    host.replace(nn.Module, "compile", compile_keeping_entry)
    host.replace(nn.Module, "_replicate_for_data_parallel", replicate_without_us)
    cuda.start()
    host.on_undo(cuda.stop)


def _notice_wrappers(host: Host) -> None:
    """Patches `torch.compile`, so that its wrapper of an instrumented model gets an entry too."""
    # A module registration hook would do this too, but compiled code guards on those.
    compile_any = torch.compile

    @functools.wraps(compile_any)
    def compile_noticing_wrapper(*args: Any, **kwargs: Any) -> Any:
        compiled = compile_any(*args, **kwargs)
        if _is_wrapper(compiled):
            with guarded:
                _attach_wrapper(compiled, _uncompiled(compiled))
        return compiled

    host.replace(torch, "compile", compile_noticing_wrapper)
