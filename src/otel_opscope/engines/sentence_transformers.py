"""Makes each call of sentence-transformers' `encode`, `predict` or `rank` one request."""

import sys
from typing import Any

from otel_opscope.data.rows import PREPROCESS
from otel_opscope.engines.interface import Host, Model
from otel_opscope.engines.torch import models
from otel_opscope.engines.torch.first_call_hook import instrumented_as
from otel_opscope.engines.torch.whole_calls import WholeCall, as_phase, as_request, wrap_method


class _Encoding(WholeCall):
    operation = "embeddings"

    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if instrumented := instrumented_as(owner):
            self.serve(instrumented.counted, self.operation)
            plan = instrumented.probes.plan
            self.ends_with_postprocess = bool(plan and plan.survey.on_host)
        elif getattr(owner, "backend", None) == "onnx" and (counted := _onnx_model_in(owner)):
            self.serve(counted, self.operation)
            self.ends_with_postprocess = True


def _onnx_model_in(owner: Any) -> Model | None:
    from otel_opscope.engines.onnxruntime.sessions import counted_as

    held = (vars(part).get(name) for part in owner.modules() for name in ("model", "auto_model"))
    return next(filter(None, (counted_as(getattr(each, "session", None)) for each in held)), None)


class _Reranking(_Encoding):
    operation = "rerank"


_CALLS = (
    ("SentenceTransformer", "encode", _Encoding),
    ("SparseEncoder", "encode", _Encoding),
    ("MultiVectorEncoder", "encode", _Encoding),
    ("CrossEncoder", "predict", _Reranking),
    ("CrossEncoder", "rank", _Reranking),
)


def install(host: Host) -> None:
    models.keep_adapted(host, adapt)


def adapt() -> None:
    models.adapt_once("sentence_transformers", _wrap)


def _wrap(host: Host) -> None:
    package = sys.modules["sentence_transformers"]
    for name, method, call in _CALLS:
        kind = getattr(package, name, object)
        wrap_method(host, kind, method, as_request(call))
        for tokenise in ("preprocess", "tokenize"):
            wrap_method(host, kind, tokenise, as_phase(PREPROCESS))
