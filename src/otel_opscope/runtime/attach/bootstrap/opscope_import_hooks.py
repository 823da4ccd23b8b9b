"""Calls a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportHooks:
    def __init__(self) -> None:
        self._waiting: dict[str, Callable[[], None]] = {}
        self._finding: set[str] = set()

    def after(self, name: str, callback: Callable[[], None]) -> None:
        """Has `callback`, which must not raise, called after that import, or now if it is done.

        It is not called for a module that is halfway through its import now.
        """
        module = sys.modules.get(name)
        if module and not getattr(module.__spec__, "_initializing", False):
            callback()
            return
        self._waiting[name] = callback
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def clear(self) -> None:
        self._waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)  # the finders that we ask may ask us in turn
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec = next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self._imported)  # type: ignore[assignment]
        return spec

    def _imported(self, name: str) -> None:
        if callback := self._waiting.pop(name, None):
            callback()


class _Loader:
    """Stands in for a module's loader, to say when the module has run."""

    def __init__(self, spec: ModuleSpec, imported: Callable[[str], None]) -> None:
        self._loader: Any = spec.loader
        self._spec, self._imported = spec, imported

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader  # the module never sees us
        self._loader.exec_module(module)
        self._imported(self._spec.name)
