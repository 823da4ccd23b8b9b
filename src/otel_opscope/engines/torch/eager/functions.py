"""Times the plain functions that models call: attention, rotary helpers, masks and the cache.

They are shared by every model in the process, so each has one shim, which is in place only while
some step is detailed. The shim calls the probe of this thread's step, or else the original.

Compiled code that we cannot see, such as an uninstrumented model on another thread, may compile
once more if it meets a shim. None is placed if the host has made recompiling an error.
"""

import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial, update_wrapper
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from otel_opscope.engines.interface import Patch, relay_calls
from otel_opscope.engines.torch.eager.bytecode import Namespace, code_of

Use = Literal[
    "sdpa", "transformers_eager", "transformers_sdpa", "attention", "rope", "mask", "cache", "graph"
]
Source = Callable[[], Callable[..., Any]]
Path = tuple[str, ...]
BRICKS: dict[Use, str] = {
    "sdpa": "FusedAttention",
    "transformers_eager": "FusedAttention",
    "transformers_sdpa": "FusedAttention",
    "attention": "FusedAttention",
    "rope": "RopeEmbedding",
    "mask": "AttentionGlue",
    "cache": "KvCache",
}
_SDPA = "scaled_dot_product_attention"
_CACHES = (
    ("transformers.cache_utils", "Cache"),
    ("transformers.generation.continuous_batching.cache", "PagedAttentionCache"),
)
_GLOBALS: tuple[tuple[re.Pattern[str], Use], ...] = (
    (re.compile(_SDPA), "sdpa"),
    (re.compile(r"\w*eager_attention_forward"), "transformers_eager"),
    (re.compile(r"_?apply_\w*(rotary|rope)\w*|rope|rotary\w*"), "rope"),
    (re.compile(r"create_\w*mask"), "mask"),
)

active_probes: ContextVar[Mapping["Shared", Callable[..., Any]] | None] = ContextVar(
    "opscope_probes", default=None
)


class Shared:
    """One function that models share, and the patch that puts its shim in place."""

    def __init__(self, owner: Any, name: str, use: Use, source: Source, path: Path) -> None:
        """`source` finds the function that callers get when `owner[name]` is not patched."""
        self.use, self._source, self.original = use, source, source()
        shim = _Shim(self)
        self.patch = Patch(
            owner, name, _standing_in(owner[name], path, shim) if path else shim, "detailed steps"
        )

    @property
    def is_stale(self) -> bool:
        """Whether the host has put another function there, which the shim would hide."""
        return self.patch.is_stale or self._source() not in (self.original, self.patch.replacement)


_shared: dict[tuple[int, str], Shared] = {}


def shared_functions(modules: Iterable[nn.Module]) -> list[Shared]:
    """Finds the functions that these modules' code names. The caller holds the patches' lock."""
    codes = {id(code): code for code in map(code_of, modules)}.values()
    found = [each for code in codes for body in code.bodies for each in _named_in(*body)]
    for module, name in _CACHES if any(code.mentions("update") for code in codes) else ():
        if "update" in vars(cache := getattr(sys.modules.get(module), name, object)):
            found.append(_share(cache, "update", "cache", partial(vars(cache).get, "update")))
    return list(dict.fromkeys(found))


def _named_in(namespace: Namespace, names: frozenset[str]) -> Iterator[Shared]:
    for name in names & namespace.keys():
        known = _shared.get((id(namespace), name))
        value = namespace[name]
        if known and value is known.patch.replacement:
            yield known
        elif name == "ALL_ATTENTION_FUNCTIONS":
            # vLLM's only lead to a layer of its own, which is the brick.
            for choice in (each for each in value if not each.startswith("vllm")):
                use: Use = "transformers_sdpa" if choice == "sdpa" else "attention"
                yield _share(value._local_mapping, choice, use, partial(value.get, choice))
        elif _SDPA in names and (path := _path_to_sdpa(value, names)):
            if not namespace.get("__name__", "").startswith("torch."):
                yield _share(namespace, name, "sdpa", partial(getattr, nn.functional, _SDPA), path)
        elif callable(value) and not isinstance(value, type):
            for pattern, use in _GLOBALS:
                if pattern.fullmatch(name):
                    yield _share(namespace, name, use, partial(namespace.get, name))


def _path_to_sdpa(value: object, names: frozenset[str]) -> Path:
    if value is nn.functional:
        return (_SDPA,)
    if "functional" not in names:
        return ()
    return ("functional", _SDPA) if value is nn else ("nn", "functional", _SDPA) * (value is torch)


def _share(owner: Any, name: str, use: Use, source: Any, path: Path = ()) -> Shared:
    known = _shared.get((id(owner), name))
    if known is None or known.is_stale:
        known = _shared[id(owner), name] = Shared(owner, name, use, source, path)
    return known


class _Shim:
    """Stands for a shared function, and calls this thread's probe for it if there is one."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._original = shared, shared.original
        update_wrapper(self, shared.original, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (probes := active_probes.get()) is None:
            return self._original(*args, **kwargs)
        return probes.get(self._shared, self._original)(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self._original, FunctionType)
        return MethodType(self, instance) if binds else self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the original, since a model may have kept the function that it found."""
        return operator.getitem, ((self._original,), 0)


relay_calls(_Shim, active_probes, "_shared", "_original")


def _standing_in(module: ModuleType, path: Path, shim: object) -> object:
    """A view of `module` that leads to the shim.

    torch's own namespace is never patched: tensor subclasses such as `CausalBias` compare the
    function that they are given with the one in it, and would compute something else.
    """
    if not path:
        return shim
    view = ModuleType(module.__name__)
    names = vars(view)
    names[path[0]] = _standing_in(getattr(module, path[0]), path[1:], shim)
    names["__getattr__"] = partial(getattr, module)
    return view
