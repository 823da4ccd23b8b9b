"""Finds ONNX Runtime's sessions, and wraps their runs so that each becomes a step.

We wrap the methods of the native session, since every way of running ends in one of those, even a
method that the host took hold of earlier. `pool` explains why no run may be missed.
"""

import contextvars
import functools
import operator
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import (
    Host,
    Model,
    add_upkeep,
    after_fork,
    chosen_name,
    count_known_runs,
    end_abandoned,
    fault,
    guarded,
    host_now,
    is_enabled,
    now,
    open_step,
    patch_lock,
)
from otel_opscope.engines.onnxruntime.bridge import TINY_MODEL
from otel_opscope.engines.onnxruntime.inputs import Shaped, as_bound
from otel_opscope.engines.onnxruntime.runs import InstrumentedSession, Run, follow_cache

Feed = Callable[[tuple[Any, ...]], Mapping[str, Any]]
_sessions: dict[int, InstrumentedSession] = {}  # by the id of the native session
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # given to `instrument`
_bound: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()
_patches: list[Host] = []
_finding: list[Host] = []


class AsyncRunError(Exception):
    """Names the failure of `run_async`, which gives its callback only a text."""


def install(host: Host) -> None:
    _patch()
    _finding.append(host)
    host.on_undo(_stop_finding)


def instrument(session: Any, name: str | None) -> None:
    _names[session] = name or _names.get(session) or name_of(session)
    _patch()
    _watch(session, _names[session], is_new=False)


def uninstrument(session: Any) -> None:
    _names.pop(session, None)
    _forget(id(session._sess))


def counted_as(session: Any) -> Model | None:
    found = _sessions.get(id(getattr(session, "_sess", None)))
    return found.counted if found else None


def name_of(session: Any) -> str:
    """Names a model for its hub id, its file (its folder, if that is `model`), or its graph."""
    if not (path := getattr(session, "_model_path", None)):
        return chosen_name(as_label(session.get_modelmeta().graph_name or "onnx", "name"))
    file = PurePath(os.path.abspath(path))
    if hub := re.search(r"models--([^/]+)/snapshots/", file.as_posix()):
        source = hub[1].replace("--", "/")
    else:
        folders = (x.name for x in file.parents if not re.fullmatch(r"onnx|\d+", x.name))
        source = next(folders, "") if "model" in file.stem.split("_") else ""
    parts = (source, "" if source and file.stem == "model" else file.stem)
    return chosen_name(as_label("/".join(filter(None, parts)), "name"))


def _watch(session: Any, name: str, is_new: bool) -> None:
    if (key := id(session._sess)) not in _sessions:
        _sessions.setdefault(key, InstrumentedSession(session, is_new))
        weakref.finalize(session._sess, _sessions.pop, key, None).atexit = False
        _sessions[key].pool.has_unseen_runs()  # the process is likelier to be idle now than later
    _sessions[key].count_as(name)


def _forget(key: int) -> None:
    """Stops counting a session. If its pool is logging it stays wrapped, to have that emptied."""
    with patch_lock():
        if session := _sessions.get(key):
            session.count_as(None)
            if not session.pool.may_log:
                del _sessions[key]
        if _patches and not (_sessions or _finding):
            _patches.pop().undo()


def _stop_finding() -> None:
    _finding.clear()
    for key in {0, *_sessions} - {id(session._sess) for session in _names}:
        _forget(key)


def _patch() -> None:
    with patch_lock():
        if _patches:
            return
        _patches.append(host := Host("onnxruntime"))
        package = sys.modules["onnxruntime"]
        native, made = package.capi._pybind_state, package.InferenceSession
        for name, (options_at, feed_in) in _WAYS.items():
            if original := getattr(native.InferenceSession, name, None):
                method = _timed(original, options_at, feed_in)
                if name in _GIVEN_ARRAYS:
                    method = count_known_runs(original, method, _sessions, *_GIVEN_ARRAYS[name])
                host.replace(native.InferenceSession, name, method)
        if hasattr(native.InferenceSession, "run_async"):
            host.wrap(native.InferenceSession, "run_async", _run_async)
        for name in ("bind_input", "bind_ortvalue_input", "clear_binding_inputs"):
            host.replace(native.SessionIOBinding, name, _noting(native.SessionIOBinding, name))
        # `set_providers` comes this way too, with a new native session.
        making = "_bind_session" if hasattr(made, "_bind_session") else "_create_inference_session"
        host.wrap(made, making, _on_new_session)


def _on_new_session(original: Callable[..., Any], session: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(session, *args, **kwargs)
    is_wanted = is_enabled() and getattr(session, "_model_bytes", None) is not TINY_MODEL
    if is_wanted and (name := _names.get(session) or (name_of(session) if _finding else None)):
        _watch(session, name, is_new=True)
    return result


def _timed(original: Callable[..., Any], options_at: int, feed_in: Feed) -> Callable[..., Any]:
    """Wraps a synchronous way of running. The recorder counts known batches without coming here."""

    @functools.wraps(original)
    def run(self: Any, *args: Any) -> Any:  # `Pool` knows a run by these two names
        if (session := _sessions.get(id(self))) is None:
            return original(self, *args)
        if not session.pool.is_settled:
            session.pool.wait()
        start_ns, outer, step, run = now(), open_step(), None, None
        try:
            try:
                if counted := session.counted:
                    feed, has_options = feed_in(args), args[options_at] is not None
                    if (batch := session.inputs.read(feed)).kind != "forward":
                        follow_cache(counted, batch)
                    step = session.begin_plain(counted, batch, has_options, start_ns)
                    if step is None and is_enabled():
                        since_ns, run = host_now(), Run(session, counted, batch)
                        run.begin(has_options, is_async=False)
                        add_upkeep(since_ns)
                        if run.options:
                            args = (*args[:options_at], run.options, *args[options_at + 1 :])
                    elif step and session.input_name:
                        session.teach_recorder(step.counter, batch, feed.get(session.input_name))
            except Exception as error:
                fault(error)
            result = original(self, *args)
            if step:
                step.end(*batch.counts, padding_tokens=batch.padding)
            elif run:
                _end(run, None)
            return result
        except BaseException as error:
            if run:
                _end(run, error)
            end_abandoned(outer, error)
            raise
        finally:
            if session.pool.may_log:
                session.note_logging(now() - start_ns)

    return run


def _end(run: Run, error: BaseException | None) -> None:
    since_ns = host_now()
    with guarded:
        run.end(error)
    add_upkeep(since_ns)


def _run_async(original: Callable[..., Any], native: Any, *args: Any) -> Any:
    """Wraps `run_async`, whose step ends on a thread of the pool, before the host's callback."""
    if (session := _sessions.get(id(native))) is None:
        return original(native, *args)
    (names, feed, callback, data, options), pool, run = args, session.pool, None
    pool.wait()
    # The step is open in a context of its own, since the caller goes on to other things.
    context, start_ns = contextvars.copy_context(), now()

    def leave(error: BaseException | None) -> None:
        pool.async_runs.discard(leave)
        if run:
            context.run(_end, run, error)

    def finish(results: Any, data: Any, failure: str) -> Any:
        with guarded:
            leave(AsyncRunError() if failure else None)
            if pool.may_log:
                session.note_logging(now() - start_ns)
        return callback(results, data, failure)

    try:
        with guarded:
            if (counted := session.counted) and is_enabled():
                if (batch := session.inputs.read(feed)).kind != "forward":
                    follow_cache(counted, batch)
                run = Run(session, counted, batch)
                context.run(run.begin, options is not None, is_async=True)
                options = run.options or options
        pool.async_runs.add(leave)
        told = finish if callable(callback) else callback  # which ONNX Runtime will refuse
        return original(native, names, feed, told, data, options)
    except BaseException as error:
        leave(error)
        raise


def _noting(binding: type, name: str) -> Callable[..., Any]:
    """Wraps a binding's method to note its inputs, which a binding cannot be asked for."""
    original = getattr(binding, name)

    @functools.wraps(original)
    def note(native: Any, *args: Any) -> Any:
        result = original(native, *args)
        try:
            if not args:
                _bound.pop(native, None)
            else:  # a name, and then a value or else a device, a type, a shape and a pointer
                value = as_bound(*args) if len(args) == 2 else Shaped(tuple(args[3]))
                _bound.setdefault(native, {})[args[0]] = value
        except Exception as error:
            fault(error)
        return result

    return note


def _forget_parents_runs() -> None:
    for session in _sessions.values():
        session.pool.forget_runs()


# For each native method, which argument is its `RunOptions`, and how to find its inputs.
_WAYS: dict[str, tuple[int, Feed]] = {
    "run": (2, operator.itemgetter(1)),
    "run_with_ort_values": (2, operator.itemgetter(0)),
    "run_with_iobinding": (1, lambda args: _bound.get(args[0], {})),
    "run_with_ortvaluevector": (0, lambda args: dict(zip(args[1], args[2], strict=False))),
}
# For those whose inputs may be arrays, the argument that leads to them, and how.
_GIVEN_ARRAYS = {"run": (1, None), "run_with_iobinding": (0, _bound.get)}
after_fork(_forget_parents_runs)
