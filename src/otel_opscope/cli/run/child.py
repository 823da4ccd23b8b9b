"""Runs a command as if nothing stood between it and whoever started us.

We block signals, wait for them, and send them on. Those from a terminal already reach the child, so
they are not sent again. One that a program sends to the whole process group does arrive twice.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence

_NOT_PASSED_ON = "KILL STOP TSTP CONT SEGV BUS FPE ILL TRAP SYS PIPE XCPU XFSZ"
"""These signals stop, wake or end us together with the child, or tell of a fault of our own."""
_TO_THE_GROUP = "HUP INT QUIT WINCH TTIN TTOU"
"""A terminal sends these to the child as well, and a second Ctrl-C often means "quit now"."""
_NAMING_US = ("LISTEN_PID", "WATCHDOG_PID", "SYSTEMD_EXEC_PID")
"""systemd sets these to our process id. They must name the child, or it ignores its sockets."""
_FIRST_LISTEN_FD = 3
_SET_PARENT_DEATH_SIGNAL = 1


def _signals(names: str) -> set[int]:
    return {signal.Signals[f"SIG{name}"] for name in names.split()}


class Child:
    """Starts the user's command, passes our signals on to it, and waits for it."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        """Call this before any thread is started, so that all have the signals blocked."""
        self._waited: set[int] = set()
        if os.name != "posix":
            self._process = subprocess.Popen(command, env={**os.environ, **variables})
            return
        self._waited = set(map(int, signal.valid_signals())) - _signals(_NOT_PASSED_ON)
        # An ignored SIGCHLD, the default on macOS, would never be pending.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._waited)
        naming_us = [name for name in _NAMING_US if os.environ.get(name) == str(os.getpid())]
        prepare = self._preparation(variables, naming_us)
        try:
            self._process = subprocess.Popen(command, close_fds=False, preexec_fn=prepare)
        except OSError:
            self.stop_passing_signals()
            raise
        if "LISTEN_PID" in naming_us and (count := os.environ.get("LISTEN_FDS", "")).isdecimal():
            for number in range(_FIRST_LISTEN_FD, _FIRST_LISTEN_FD + int(count)):
                with contextlib.suppress(OSError):  # we would keep open what the server closes
                    if os.get_inheritable(number):
                        os.close(number)

    def wait(self) -> int:
        """Returns the child's exit code, or minus the signal that ended it."""
        if self._waited:
            waiter = threading.get_ident()
            threading.Thread(target=self._wake_at_end, args=(waiter,), daemon=True).start()
        while self._process.returncode is None:
            if not self._waited:  # Windows gives Ctrl-C to every process of the console
                with contextlib.suppress(KeyboardInterrupt):
                    self._process.wait()
                continue
            number, from_kernel = self._next_signal()
            if number == signal.SIGCHLD:
                self._reap()
            elif from_kernel and number == signal.SIGHUP and os.getsid(0) == os.getpid():
                self._pass_on(number)  # of a hang-up, only the session's leader is told
                self._pass_on(signal.SIGCONT)
            elif not (from_kernel and number in _signals(_TO_THE_GROUP)):
                self._pass_on(number)
            elif number in (signal.SIGTTIN, signal.SIGTTOU):  # so that the shell sees a stopped job
                signal.raise_signal(signal.SIGSTOP)
        return self._process.returncode

    def stop_passing_signals(self) -> None:
        if self._waited:
            while late := self._waited.intersection(signal.sigpending()):  # they were for the child
                signal.sigwait(late)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _pass_on(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(self._process.pid, number)

    def _wake_at_end(self, waiter: int) -> None:
        """Wakes `wait` when the child ends, as another launcher's thread may take SIGCHLD."""
        if hasattr(os, "waitid"):
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        signal.pthread_kill(waiter, signal.SIGCHLD)

    def _next_signal(self) -> tuple[int, bool]:
        """Waits for a signal. Also returns whether the kernel sent it, as for a terminal."""
        if not hasattr(signal, "sigwaitinfo"):  # macOS does not say who sent it
            number: int = signal.sigwait(self._waited)
            return number, number in (signal.SIGINT, signal.SIGQUIT) and os.isatty(0)
        info = signal.sigwaitinfo(self._waited)
        return info.si_signo, info.si_code > 0

    def _reap(self) -> None:
        """Collects every child that ended: a container's first process also inherits orphans."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])

    def _preparation(
        self, variables: Mapping[str, str], naming_us: list[str]
    ) -> Callable[[], None]:
        """Returns what the child runs between fork and exec, when its process id is known."""
        control = None
        if sys.platform == "linux":
            with contextlib.suppress(ImportError, OSError):
                import ctypes

                control = ctypes.CDLL(None).prctl

        def prepare() -> None:
            os.environ.update(variables, **dict.fromkeys(naming_us, str(os.getpid())))
            if control:  # SIGKILL cannot be passed on, and must not leave a server running
                control(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGTERM))
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

        return prepare


def end_like(status: int) -> int:
    """Ends by the signal that ended the child, if one did. Otherwise, the status to exit with."""
    if status >= 0:
        return status
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the child's
    with contextlib.suppress(OSError):  # SIGKILL has no other action
        signal.signal(-status, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    signal.raise_signal(-status)
    return 128 - status
