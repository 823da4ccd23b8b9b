"""Reads the config of `opscope shapes --model`, and has transformers build it with no weights.

`engines/transformers/meta_model` does the counting. If transformers knows only the language part of
a model, that part is worked out, and nothing is said to fit. Layers for speculative decoding, which
transformers does not build, are in no figure.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import transformers
from transformers.utils import cached_file

from otel_opscope.cli.diagnostics import blamed_on, tell
from otel_opscope.data.workload import Footprint, Workload
from otel_opscope.engines.transformers.meta_model import MetaModel
from otel_opscope.formats.quantisation import read_schemes
from otel_opscope.formats.text.embedded_json import json_objects
from otel_opscope.formats.text.files import decode, read_limited
from otel_opscope.formats.text.streams import open_stream
from otel_opscope.ops.weight_formats import Format, Matrix

# Where ModelOpt, AutoGPTQ and AutoAWQ write their settings.
_BESIDE = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_LANGUAGE_PARTS = ("text_config", "llm_config", "language_config")
_LIMITS = ("max_position_embeddings", "max_seq_len")


class ShapesModel:
    def __init__(self, source: str, dtype: str) -> None:
        self._source = source
        transformers.logging.set_verbosity_error()
        with blamed_on(source):
            given, beside = _read_files(os.path.expanduser(source))
            self._schemes = read_schemes(given, beside)
            config, self._is_part = _config_of(given)
            text = config.get_text_config()
            _refuse_ignored_sizes(given, text)
            if dtype == "auto":
                # Quantised models are served in 16 bits, and their configs need not say so.
                usual = "bfloat16" if self._schemes else "float32"
                stated = given.get("dtype") or given.get("torch_dtype")
                dtype = str(config.dtype or text.dtype or stated or usual)
            self.dtype = dtype.removeprefix("torch.")
            cache_bits = next((each.cache_bits for each in self._schemes if each.cache_bits), None)
            # transformers ties the head of any T5, until it loads weights that differ.
            unties = config.is_encoder_decoder and given.get("tie_word_embeddings") is False
            rest = self.dtype, self._format_of, cache_bits
            try:
                self._model = MetaModel(config, *rest, unties=unties)
            except ImportError:  # an image encoder may be another library's
                self._model = MetaModel(text, *rest, unties=unties)
                self._is_part = True
            except TypeError as error:  # transformers checks only some values, and names no key
                raise ValueError(f"a value in it seems to have the wrong type: {error}") from None
        self.max_context: int = sys.maxsize
        if (positions := next(filter(None, (getattr(text, x, 0) for x in _LIMITS)), 0)) > 0:
            self.max_context = positions

    def work_out(self, batch: int, context: int) -> tuple[dict[str, Workload], Footprint]:
        limit = f"its config allows a context of only {self.max_context:,}"
        is_over = context > self.max_context
        problem = f": {limit}" if is_over else " cannot be run from its shapes alone"
        with blamed_on(self._source + problem):
            passes, footprint = self._model.work_out(batch, context)
        if is_over:
            self._warn(limit)
        if list(passes) == ["prefill"]:
            self._warn("transformers keeps no cache for it, so its decode is left out")
        if footprint.weight_bytes is None:
            self._warn(f"the size of its weights is not known: {', '.join(footprint.formats)}")
        return passes, replace(footprint, language_part_only=self._is_part)

    def _format_of(self, matrix: Matrix) -> Format | None:
        return next(filter(None, (each.format_of(matrix) for each in self._schemes)), None)

    def _warn(self, text: str) -> None:
        tell(f"{self._source}: {text}")


def _read_files(source: str) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The config, and the quantiser's own file if there is one beside it."""
    path = os.path.join(source, "config.json") if os.path.isdir(source) else source
    is_path = path.startswith((".", os.sep, "-")) or path.lower().endswith((".json", ".gz"))
    if is_path or os.path.exists(path):
        others = (os.path.join(os.path.dirname(path), name) for name in _BESIDE)
    else:
        path = cached_file(source, "config.json")
        others = (
            cached_file(source, x, _raise_exceptions_for_missing_entries=False) for x in _BESIDE
        )
    config = next((x for x in _objects_in(path) if isinstance(x.get("model_type"), str)), None)
    if config is None:
        raise ValueError("it is not a model's config, since it has no model_type")
    if other := next((each for each in others if each and os.path.isfile(each)), None):
        with blamed_on(os.path.basename(other)):
            for found in _objects_in(other):
                return config, found
            raise ValueError("it holds no JSON object")
    return config, None


def _objects_in(path: str) -> Iterator[dict[str, Any]]:
    with open_stream(path) as stream:
        text = decode(read_limited(stream))
    for found in json_objects(text):
        if isinstance(found, ValueError):  # what follows could be a part of it, with its own type
            raise found
        yield found


def _config_of(given: dict[str, Any]) -> tuple[Any, bool]:
    """transformers' config for a file's, and whether it is only the model's language part."""
    parts = [given[key] for key in _LANGUAGE_PARTS if isinstance(given.get(key), dict)]
    # A part that brings its own code may differ from the type that it names.
    for each in (given, *(part for part in parts if "auto_map" not in part)):
        settings = {key: value for key, value in each.items() if key != "quantization_config"}
        kind = each.get("model_type")
        # A type of its own may still be run by one of transformers' classes, as Kimi K2 is.
        known = getattr(transformers, (each.get("architectures") or [""])[0], None)
        if known and kind not in transformers.CONFIG_MAPPING:
            kind = settings["model_type"] = known.config_class.model_type
        if kind in transformers.CONFIG_MAPPING:
            return transformers.CONFIG_MAPPING[kind].from_dict(settings), each is not given
    raise ValueError(
        f"transformers does not know the model type {given['model_type']!r}: "
        "a newer release may, and code from a model's repository is never run"
    )


def _refuse_ignored_sizes(given: dict[str, Any], text: Any) -> None:
    """Refuses a config whose sizes transformers has not found, and has replaced with defaults."""
    if not any(isinstance(each, dict) and "hidden_size" in each for each in given.values()):
        for key in ("hidden_size", "num_hidden_layers"):
            if key in given and given[key] != (taken := getattr(text, key, given[key])):
                raise ValueError(f"its {key} is {given[key]!r}, but transformers reads {taken!r}")
