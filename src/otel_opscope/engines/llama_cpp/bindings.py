"""Times the models of llama-cpp-python, by loading our library beside its own.

The calling thread reads the ring at the end of each call, and a few times a second within one.
Calls inside llama.cpp reach our library through `native/redirect.h`, and those that ctypes makes
are patched here.
"""

import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable, Generator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import (
    NOT_FAILURES,
    Host,
    add_upkeep,
    after_fork,
    chosen_name,
    guarded,
    host_now,
    is_enabled,
    now,
)
from otel_opscope.engines.llama_cpp import MISSING, library_path
from otel_opscope.engines.llama_cpp.programs import name_of_file
from otel_opscope.engines.llama_cpp.replay import Context, Program, Source

_CALLED_BY_CTYPES = ("llama_decode", "llama_encode", "llama_get_embeddings_seq", "llama_free")
_READ_EVERY_NS = 250_000_000


@cache
def _library() -> ctypes.CDLL | None:
    if (path := library_path()) is None:
        logging.getLogger("otel_opscope").warning("opscope: %s", MISSING)
        return None
    library = ctypes.CDLL(str(path))
    library.opscope_attach.argtypes = [ctypes.c_void_p]
    library.opscope_follow.argtypes = [ctypes.c_void_p, ctypes.c_bool]
    library.opscope_hook.restype = ctypes.c_void_p
    return library


class _Engine:
    """The patches on llama-cpp-python, the models that they time, and this process's ring."""

    def __init__(self) -> None:
        self.names: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
        """For each model that was given or found. None if it is to be left alone."""
        self.finds_models = False
        self._host: Host | None = None
        self.forget_ring()

    def forget_ring(self) -> None:
        self._lock = threading.RLock()
        self._source: Source | None = None
        self._names_by_context: dict[int, str] = {}
        self._generating: set[int] = set()
        self._read_ns = 0

    def patch(self) -> None:
        with self._lock:
            if self._host or not (library := _library()) or not self._attach(library):
                return
            host = self._host = Host("llama-cpp-python")
            calls = sys.modules["llama_cpp.llama_cpp"]
            for name in _CALLED_BY_CTYPES:
                if address := library.opscope_hook(name.encode()):
                    theirs = getattr(calls, name)
                    ours = ctypes.CFUNCTYPE(theirs.restype, *theirs.argtypes)(address)
                    host.replace(calls, name, ours)
            model = sys.modules["llama_cpp.llama"].Llama
            host.wrap(model, "generate", self._generate)
            for name in ("eval", "sample", "embed"):
                host.wrap(model, name, self._call)

    def unpatch_if_unused(self) -> None:
        """Undoes the patches once no model is timed. Until then `llama_free` must be seen."""
        with self._lock:
            if self._host and not self.finds_models and not any(self.names.values()):
                self._host.undo()
                self._host = None

    def leave(self, model: Any) -> None:
        if self.names.get(model) and (library := _library()):
            library.opscope_follow(model._ctx.ctx, False)
            self._read()
        self.names[model] = None

    def _attach(self, library: ctypes.CDLL) -> Source | None:
        handle = sys.modules["llama_cpp.llama_cpp"]._lib._handle
        if self._source is None and (descriptor := library.opscope_attach(handle)) >= 0:
            try:
                self._source = Source(
                    descriptor, Program(lambda at, *_: self._names_by_context[at])
                )
            finally:
                os.close(descriptor)
        return self._source

    def _follow(self, model: Any) -> Context | None:
        """Has our library count the model's context, if the model is to be timed."""
        if self.finds_models and model not in self.names:
            self.names[model] = chosen_name(_own_name(model))
        if not (is_enabled() and (name := self.names.get(model)) and (library := _library())):
            return None
        with self._lock:
            if not (source := self._attach(library)):
                return None
            index = library.opscope_follow(model._ctx.ctx, True)
            self._read()
            self._names_by_context[index] = name
            if context := source.contexts.get(index):
                context.begin()
            return context

    def _read(self, then: Callable[[], None] | None = None) -> None:
        with guarded, self._lock:
            since_ns, self._read_ns = host_now(), now()
            if source := self._source:
                source.read(may_be_quiet=False)
                if then:
                    then()
                    source.read(may_be_quiet=False)
                add_upkeep(since_ns + source.spent_ns)
                source.spent_ns = 0

    def _call(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        context = None if id(model) in self._generating else self._follow(model)
        try:
            return original(model, *args, **kwargs)
        finally:
            if context:
                self._read(context.flush)

    def _generate(
        self, original: Callable[..., Any], model: Any, tokens: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._tokens(original(model, tokens, *args, **kwargs), model, tokens)

    def _tokens(
        self, made: Generator[int, Any, None], model: Any, prompt: Any
    ) -> Generator[int, Any, None]:
        """Yields what `generate` yields, and counts the whole as one request."""
        context, request, token, sent, error = None, None, None, None, ""
        with guarded:
            if context := self._follow(model):
                with self._lock:
                    request = context.open_request(len(prompt))
        try:
            while True:
                self._generating.add(id(model))
                try:
                    token = made.send(sent)
                finally:
                    self._generating.discard(id(model))
                sent = yield token
                if context and now() > self._read_ns + _READ_EVERY_NS:
                    self._read()
        except StopIteration:
            return
        except BaseException as raised:
            error = "" if type(raised).__name__ in NOT_FAILURES else type(raised).__name__
            raise
        finally:
            made.close()
            if context and request:
                self._read(
                    lambda: context.close_request(request, error, not _ends_text(model, token))
                )


def _ends_text(model: Any, token: int | None) -> bool:
    """Whether a token ends the text, in which case llama-cpp-python leaves it out of `usage`."""
    if token is None or not model._model.model:
        return False
    return bool(sys.modules["llama_cpp.llama_cpp"].llama_vocab_is_eog(model._model.vocab, token))


def _own_name(model: Any) -> str:
    found = name_of_file(os.fspath(model.model_path)) or model.metadata.get("general.name")
    return as_label(found or "Llama", "model")


_engine = _Engine()
after_fork(_engine.forget_ring)


def install(host: Host) -> None:
    def stop_finding() -> None:
        _engine.finds_models = False

    _engine.finds_models = True
    host.on_undo(stop_finding)
    _engine.patch()


def instrument(model: Any, name: str | None) -> None:
    if name or not _engine.names.get(model):
        _engine.leave(model)
        _engine.names[model] = name or chosen_name(_own_name(model))
    _engine.patch()


def uninstrument(model: Any) -> None:
    _engine.leave(model)
    _engine.unpatch_if_unused()
