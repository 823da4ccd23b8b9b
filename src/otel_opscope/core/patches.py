"""Every change that we make to somebody else's class, module or object, and how it is undone."""

import functools
import operator
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

from otel_opscope.core.ledger import ledger

_ABSENT: Any = object()
# Re-entrant, because a finalizer or signal handler may call a model while we hold it.
lock = threading.RLock()
ledger.after_fork.append(lambda: globals().update(lock=threading.RLock()))
_made: WeakSet["Patch"] = WeakSet()


class Patch:
    """A replacement of one name, with any number of holders. Threads that share one hold `lock`."""

    def __init__(self, owner: Any, name: str, replacement: object, purpose: str) -> None:
        """`owner` is a class, or a dictionary of names."""
        self._owner, self._name, self.replacement, self.purpose = owner, name, replacement, purpose
        # Both are C, since a detailed step places and removes a dozen patches with cold caches.
        is_table = isinstance(owner, dict)
        self._current = functools.partial((owner if is_table else vars(owner)).get, name, _ABSENT)
        self._set = functools.partial(operator.setitem if is_table else setattr, owner, name)
        self._original = self._current()
        self._holders = 0
        _made.add(self)

    def __str__(self) -> str:
        if isinstance(owner := self._owner, dict):
            return f"{owner.get('__name__', 'an object')}.{self._name}"
        return f"{owner.__module__}.{owner.__qualname__}.{self._name}"

    @property
    def is_stale(self) -> bool:
        """Whether somebody else has changed the name, so that we must leave it alone."""
        current = self._current()
        return current is not self._original and current is not self.replacement

    def hold(self) -> None:
        """Puts the replacement in place, until as many calls of `release` have been made."""
        self._holders += 1
        if self._current() is self._original:
            self._set(self.replacement)

    def release(self) -> None:
        self._holders -= 1
        if not self._holders and self._current() is self.replacement:
            if self._original is not _ABSENT:
                self._set(self._original)
            elif isinstance(self._owner, dict):
                del self._owner[self._name]
            else:
                delattr(self._owner, self._name)


def held_patches() -> list[Patch]:
    with lock:
        return [patch for patch in _made if patch._holders]


class Patches:
    """Changes that are made for one purpose, and undone together."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Sends calls of `owner.name` to `wrapper(original, ...)`, and contains its failures."""
        self.replace(owner, name, guarded_wrapper(getattr(owner, name), wrapper))

    def replace(self, owner: Any, name: str, replacement: object) -> None:
        """As `wrap`, for a replacement that guards itself: one that is hot, or that is traced."""
        names = owner if isinstance(owner, type) else vars(owner)
        self.hold(Patch(names, name, replacement, self.purpose))

    def hold(self, patch: Patch) -> None:
        with lock:
            patch.hold()
            self._undo.callback(patch.release)

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undo.callback(callback)

    def undo(self) -> None:
        with lock:
            self._undo.close()


def guarded_wrapper(original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `original`. Whatever `wrapper` does wrong, that runs once and gives its outcome."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        outcome: list[tuple[Any, BaseException | None]] = []

        def call_original(*args: Any, **kwargs: Any) -> Any:
            try:
                outcome.append((original(*args, **kwargs), None))
            except BaseException as error:
                outcome.append((None, error))
                raise
            return outcome[-1][0]

        try:
            try:
                return wrapper(call_original, *args, **kwargs)
            except Exception as error:
                if outcome and error is outcome[-1][1]:
                    raise
                ledger.fault(error)
            if not outcome:
                return original(*args, **kwargs)
            if outcome[-1][1] is not None:
                raise outcome[-1][1]
            return outcome[-1][0]
        finally:
            outcome.clear()  # an error's traceback holds this frame

    return wrapped
