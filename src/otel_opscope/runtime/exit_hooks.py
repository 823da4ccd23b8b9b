"""Runs our last export where a process ends without `atexit`: SIGTERM, and `os._exit`.

Our SIGTERM handler only ever stands in for the default action, and `signal.signal` and
`signal.getsignal` show it as that. So a host sees what it would have seen, and a server that
restores the default and signals itself, as uvicorn does, still comes by us.

For that, `os._exit`, `signal.signal`, `signal.getsignal` and `signal.set_wakeup_fd` are wrapped
until `shutdown()`. Only the main thread may set a handler, so we must be armed from it.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable
from signal import SIGTERM
from typing import Any, NoReturn

from otel_opscope.core.guard import guarded
from otel_opscope.core.ledger import ledger
from otel_opscope.core.patches import Patches
from otel_opscope.runtime import threads

PATIENCE_SECONDS = 1.9
_MAIN_THREAD_SECONDS = 0.05
_LONGEST_END_SECONDS = 15
# `signal` calls these by name, so patching them also reaches `from signal import signal`.
_set_handler, _get_handler, SIG_DFL = _signal.signal, _signal.getsignal, _signal.SIG_DFL
_set_wakeup = _signal.set_wakeup_fd


class ExitHooks:
    """Calls `finish` as the process ends, however it ends, and gives it `PATIENCE_SECONDS`."""

    def __init__(self, finish: Callable[[], None]) -> None:
        """`finish` has `PATIENCE_SECONDS`."""
        self._finish = finish
        self._patches: Patches | None = None
        self._armed_in: int | None = None
        self._reader: int | None = None
        self._writer: int | None = None
        """Its number stays ours for good: an event loop may have saved it, to put it back."""
        self._handler = self._terminated
        self._forget_end()

    def _forget_end(self) -> None:
        self._is_ending = self._is_in_atexit = self._is_terminated = False
        self._is_finishing = self._is_finished = False

    def arm(self) -> None:
        self._armed_in = os.getpid()
        self._patches = self._patches or self._patch()
        self._stand_in()

    def disarm(self) -> None:
        if self._is_ending:  # the handler must stay, or a second SIGTERM would cut us off
            return
        self._armed_in = None
        if self._step_aside() and self._patches:
            self._patches.undo()
            self._patches = None

    def at_exit(self) -> None:
        """Finishes at a normal exit. A SIGTERM meanwhile waits, or it would run amid our locks."""
        if self._is_ending:  # another thread is ending the process, with a status of its own
            time.sleep(_LONGEST_END_SECONDS)
        self._is_ending = self._is_in_atexit = self._is_finishing = True
        try:
            self._run_finish()
        finally:
            self._is_ending = False
            self.disarm()
            self._is_in_atexit = False
            if self._is_terminated:
                self._die()
            self._forget_end()  # a later exit handler may start us again

    def forked(self) -> None:
        """Disarms a forked child, which has no watcher thread and will probably time nothing."""
        self._armed_in = None
        self._forget_end()
        _close(self._reader)
        self._step_aside()
        _close(self._writer)  # a daemon will close every descriptor, and use them anew
        self._reader = self._writer = None

    def _patch(self) -> Patches:
        exit_now, set_handler, get_handler = os._exit, _signal.signal, _signal.getsignal
        set_wakeup = signal.set_wakeup_fd

        @functools.wraps(exit_now)
        def exit_after_us(status: int) -> NoReturn:
            if self._armed_in != os.getpid() or not isinstance(status, int):
                exit_now(status)
            try:
                self._end()
            finally:
                exit_now(status)

        @functools.wraps(set_handler)
        def set_handler_over_ours(signalnum: int, handler: Any) -> Any:
            earlier = set_handler(signalnum, handler)
            if signalnum == SIGTERM:
                self._stop_watching()
                self._stand_in()
            return SIG_DFL if earlier is self._handler else earlier

        @functools.wraps(get_handler)
        def get_handler_but_ours(signalnum: int) -> Any:
            handler = get_handler(signalnum)
            return SIG_DFL if handler is self._handler else handler

        @functools.wraps(set_wakeup)
        def set_wakeup_over_ours(*args: Any, **kwargs: Any) -> int:
            earlier = set_wakeup(*args, **kwargs)
            if args == (-1,) and self._reader is not None and self._writer is not None:
                set_wakeup(self._writer, warn_on_full_buffer=False)
            return -1 if earlier == self._writer else earlier

        # `pickle` looks a function up in the module that it names.
        exit_after_us.__module__, set_wakeup_over_ours.__module__ = "os", "signal"
        patches = Patches("exit")
        patches.replace(os, "_exit", exit_after_us)
        patches.replace(_signal, "signal", set_handler_over_ours)
        patches.replace(_signal, "getsignal", get_handler_but_ours)
        patches.replace(signal, "set_wakeup_fd", set_wakeup_over_ours)
        return patches

    def _stand_in(self) -> None:
        """Installs our SIGTERM handler, if the signal has its default action."""
        # Process 1 is not ended by a signal that it does not handle.
        if os.name != "posix" or self._armed_in != os.getpid() or self._armed_in == 1:
            return
        # Only the main thread may set a handler, and some builds have no ctypes.
        with contextlib.suppress(ValueError, ImportError, AttributeError, OSError, RuntimeError):
            if _get_handler(SIGTERM) == SIG_DFL and not _c_function("PyOS_getsig")(SIGTERM):
                _set_handler(SIGTERM, self._handler)
                self._start_watching()

    def _step_aside(self) -> bool:
        try:
            if _get_handler(SIGTERM) is self._handler:
                _set_handler(SIGTERM, SIG_DFL)
            self._stop_watching()
        except ValueError:  # not the main thread
            return False
        return True

    def _start_watching(self) -> None:
        """Has a thread hear SIGTERM too, since a long C call may hold the main thread for ever."""
        reader, writer = os.pipe()
        self._reader, writer = reader, self._write_to(writer)
        threads.start_real_thread(self._watch, reader)
        if (hosts := _set_wakeup(writer, warn_on_full_buffer=False)) not in (-1, writer):
            _set_wakeup(hosts)

    def _stop_watching(self) -> None:
        if self._writer is not None:
            if (hosts := _set_wakeup(-1)) != self._writer:
                _set_wakeup(hosts)
            self._reader = None
            with contextlib.suppress(OSError):
                self._write_to(os.open(os.devnull, os.O_WRONLY))  # which ends the watcher

    def _write_to(self, opened: int) -> int:
        os.set_blocking(opened, False)
        if self._writer is None:
            self._writer = opened
        elif opened != self._writer:
            os.dup2(opened, self._writer, inheritable=False)
            _close(opened)
        return self._writer

    def _watch(self, reader: int) -> None:
        with contextlib.suppress(OSError):
            while signals := os.read(reader, 64):
                if SIGTERM in signals and _get_handler(SIGTERM) is self._handler:
                    if threads.are_green():  # only the main thread can run our greenlets
                        time.sleep(PATIENCE_SECONDS)
                        _kill()
                    time.sleep(_MAIN_THREAD_SECONDS)
                    self._die()
            _close(reader)

    def _terminated(self, number: int, frame: object) -> None:
        if _get_handler(SIGTERM) is not self._handler:  # a host's handler is calling the last one
            return
        if self._is_in_atexit:
            self._is_terminated = True
        elif not self._is_ending and (_holds_ledger() or threads.is_in_our_greenlet()):
            # We have interrupted what the last export needs, so ask again in a moment.
            _thread.start_new_thread(_signal_soon, ())
        else:
            self._die()

    def _die(self) -> None:
        try:
            self._end()
        finally:
            _kill()

    def _end(self) -> None:
        """Finishes on another thread, since this one may hold any lock."""
        self._is_ending = True
        for _ in range(3):  # a handler that was already due may raise
            with contextlib.suppress(BaseException):
                _mute_handlers()
                break
        if not self._is_finishing:
            self._is_finishing = True
            _thread.start_new_thread(self._run_finish, ())
        threads.wait_until(lambda: self._is_finished, time.monotonic() + PATIENCE_SECONDS)

    def _run_finish(self) -> None:
        try:
            with guarded:
                self._finish()
        finally:
            self._is_finished = True


def _kill() -> None:
    _c_function("PyOS_setsig")(SIGTERM, None)  # `signal.signal` is for the main thread
    os.kill(os.getpid(), SIGTERM)
    time.sleep(PATIENCE_SECONDS)  # another thread may be the one that takes it


def _mute_handlers() -> None:
    """Silences the host's signal handlers: without us, the process would be gone by now."""
    with contextlib.suppress(ValueError):  # not the main thread, so they cannot interrupt us
        for number in _signal.valid_signals():
            if callable(_get_handler(number)):
                _set_handler(number, lambda *_: None)


def _holds_ledger() -> bool:
    return bool(ledger.lock._is_owned())  # type: ignore[attr-defined]


def _close(descriptor: int | None) -> None:
    """Closes at once. gevent puts `os.close` off until its loop next runs."""
    if descriptor is not None:
        os.closerange(descriptor, descriptor + 1)


def _signal_soon() -> None:
    time.sleep(0.001)
    os.kill(os.getpid(), SIGTERM)


@functools.cache
def _c_function(name: str) -> Any:
    """Loads a function of Python's C API, which also knows of handlers that C libraries set."""
    import ctypes

    function = ctypes.pythonapi[name]
    function.restype = ctypes.c_void_p
    return function
