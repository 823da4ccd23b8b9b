"""Gets our last words in where a process ends without `atexit`: SIGTERM, and `os._exit`.

Our SIGTERM handler only ever stands in for the default action, and `signal.signal` and
`signal.getsignal` show it as that. So a host sees what it would have seen, and a server that
restores the default and signals itself, as uvicorn does, still comes by us.
"""

import _thread
import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable
from signal import SIG_DFL, SIGTERM
from typing import Any, NoReturn

from otel_opscope.runtime.patches import Patch
from otel_opscope.timers.ledger import ledger

PATIENCE_SECONDS = 1.9
_MAIN_THREAD_SECONDS = 0.05
_set_handler, _get_handler = signal.signal, signal.getsignal


class Endings:
    def __init__(self, last_words: Callable[[], None]) -> None:
        self._last_words = last_words
        self._patches: list[Patch] = []
        self._armed_in: int | None = None
        self._pipe: tuple[int, int] | None = None
        self._said: Any = None  # a lock, free once the last words have been said
        self._handler = self._terminated

    def arm(self) -> None:
        self._armed_in = os.getpid()
        if not self._patches:
            self._patches = self._new_patches()
            for patch in self._patches:
                patch.hold()
        self._stand_in()

    def disarm(self) -> None:
        if self._said is not None:  # the handler must stay, or a second SIGTERM would cut us off
            return
        self._armed_in = None
        if self._step_aside():
            while self._patches:
                self._patches.pop().release()

    def forked(self) -> None:
        """The child has no watcher, and most children time nothing."""
        self._armed_in = self._said = None
        if self._pipe:
            os.close(self._pipe[0])
        self._step_aside()

    def _new_patches(self) -> list[Patch]:
        exit_now, set_handler, get_handler = os._exit, signal.signal, signal.getsignal

        @functools.wraps(exit_now)
        def exit_after_us(status: int) -> NoReturn:
            try:
                self._say_last_words()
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

        return [
            Patch(vars(os), "_exit", exit_after_us),
            Patch(vars(signal), "signal", set_handler_over_ours),
            Patch(vars(signal), "getsignal", get_handler_but_ours),
        ]

    def _stand_in(self) -> None:
        # Process 1 is not ended by a signal that it does not handle.
        if os.name != "posix" or self._armed_in != os.getpid() or self._armed_in == 1:
            return
        # Only the main thread may set a handler, and some builds have no ctypes.
        with contextlib.suppress(ValueError, ImportError, AttributeError, OSError, RuntimeError):
            if _get_handler(SIGTERM) is SIG_DFL and not _c_function("PyOS_getsig")(SIGTERM):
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
        """A Python handler waits for the main thread, which a long C call may hold for ever."""
        self._pipe = reader, writer = os.pipe()
        os.set_blocking(writer, False)
        threading.Thread(
            target=self._watch, args=(reader,), name="opscope-sigterm", daemon=True
        ).start()
        if (hosts := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(hosts)

    def _stop_watching(self) -> None:
        if pipe := self._pipe:
            if (hosts := signal.set_wakeup_fd(-1)) != pipe[1]:
                signal.set_wakeup_fd(hosts)
            self._pipe = None
            os.close(pipe[1])

    def _watch(self, reader: int) -> None:
        with contextlib.suppress(OSError):
            while signals := os.read(reader, 64):
                if SIGTERM in signals and _get_handler(SIGTERM) is self._handler:
                    time.sleep(_MAIN_THREAD_SECONDS)
                    self._die()
            os.close(reader)

    def _terminated(self, number: int, frame: object) -> None:
        if _get_handler(SIGTERM) is not self._handler:  # a host's handler is calling the last one
            return
        if self._said is None and ledger.lock._is_owned():  # type: ignore[attr-defined]
            # No other thread could read the ledger, so ask again in a moment.
            _thread.start_new_thread(_signal_soon, ())
        else:
            self._die()

    def _die(self) -> None:
        try:
            self._say_last_words()
        finally:
            _c_function("PyOS_setsig")(SIGTERM, None)  # `signal.signal` is for the main thread
            os.kill(os.getpid(), SIGTERM)
            time.sleep(PATIENCE_SECONDS)  # another thread may be the one that takes it

    def _say_last_words(self) -> None:
        """On another thread, since this one may hold any lock, and must not wait for long."""
        if self._armed_in != os.getpid():
            return
        if (said := self._said) is None:
            said = _thread.allocate_lock()
            said.acquire()
            self._said = said
            _thread.start_new_thread(self._speak, (said,))
        if said.acquire(timeout=PATIENCE_SECONDS):
            said.release()

    def _speak(self, said: Any) -> None:
        try:
            self._last_words()
        except Exception as error:
            ledger.fault(error)
        finally:
            said.release()


def _signal_soon() -> None:
    time.sleep(0.001)
    os.kill(os.getpid(), SIGTERM)


@functools.cache
def _c_function(name: str) -> Any:
    """`signal.getsignal` does not know of a handler that a C library has set."""
    import ctypes

    function = ctypes.pythonapi[name]
    function.restype = ctypes.c_void_p
    return function
