"""Asks Dynamo what is compiled or being traced, and keeps it from compiling our own code.

This is most of what we use of its private interface. An ImportError here means that it has changed.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import nn
from torch._C._dynamo.eval_frame import (
    _FrameAction,
    _FrameExecStrategy,
    set_code_exec_strategy,
    set_eval_frame,
)

__all__ = ["set_eval_frame"]

CALL_SLOT = "_compiled_call_impl"
"""`Module.__call__` prefers this attribute. Pickling drops it; Dynamo skips it unless hooked."""

# TorchScript is being removed from torch.
_SCRIPTED = getattr(getattr(torch, "jit", None), "ScriptModule", ())
is_tracing = getattr(torch._C, "_is_tracing", bool)
is_transforming = torch._C._are_functorch_transforms_active
dispatch_modes = torch._C._len_torch_dispatch_stack
_TRACERS = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(*, nor_callees: bool) -> Callable[[Function], Function]:
    """Marks a function so that Dynamo runs it as it is, with or without those that it calls."""

    def mark(function: Function) -> Function:
        callees = _FrameAction.SKIP if nor_callees else _FrameAction.DEFAULT
        set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, callees))
        return function

    return mark


def take_callers_module(context: Any) -> None:
    """Runs while Dynamo traces a call slot, and sets that frame's `module` to the one being called.

    A module that has copied another's `__dict__` must still get its own code.
    """
    with suppress(AttributeError, KeyError):
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        if tracer.parent.f_code.co_name == "_wrapped_call_impl":
            tracer.symbolic_locals["module"] = tracer.parent.symbolic_locals["self"]


def is_compiled(module: nn.Module) -> bool:
    """Whether calling the module runs code from Dynamo or TorchScript, not its submodules."""
    call = vars(module).get(CALL_SLOT)
    return (
        came_from_dynamo(getattr(call, "inner", call))
        or is_scripted(module)
        or came_from_dynamo(module.forward)
    )


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, _SCRIPTED)


def came_from_dynamo(function: object) -> bool:
    """Whether the function is one that `torch.compile` returned."""
    wraps = callable(function) and hasattr(function, "_torchdynamo_orig_callable")
    return wraps and not getattr(function, "_torchdynamo_disable", False)


def has_compiled() -> bool:
    """Whether Dynamo has compiled anything in this process since it was last reset."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


def compilations() -> int:
    """A count that rises whenever Dynamo compiles."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return sum(list(frames.FRAME_COMPILE_COUNTER.values())) if frames else 0


def back_ends() -> set[str]:
    """The names of the back ends that `torch.compile` has been given in this process."""
    given = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    # `torch.compiler.disable` leaves None there.
    return {getattr(each, "compiler_name", "unnamed") for each in list(given.values()) if each}


def follows_break() -> bool:
    """Whether the graph that is being called has a graph break before or after it."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and frame.f_code.co_name != "compile_wrapper":
        code = frame.f_code
        if "_resume_in_" in code.co_name or "__resume_at_" in "".join(code.co_names):
            return True
    return False


def recompiling_raises() -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    if dynamo is None:
        return False
    stance = getattr(getattr(dynamo.eval_frame, "_stance", None), "stance", "")
    return stance == "fail_on_recompile" or bool(dynamo.config.error_on_recompile)


def is_recording() -> bool:
    """Whether this call is traced, captured or under `vmap`, so its shapes are not its work."""
    return bool(
        is_tracing()
        or torch.compiler.is_compiling()
        or is_transforming()
        or (dispatch_modes() and any(map(torch._C._get_dispatch_mode, _TRACERS)))
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
