"""Runs a transformers model on the meta device, where tensors have shapes and no values.

`weights` lists what the model stores, `dispatch` sees its ops, and `tally` makes bricks of them,
with the formulas of `attention` and `recurrence`.
"""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor

from otel_opscope.data.workload import Footprint, Workload
from otel_opscope.engines.torch.eager.roles import Roles
from otel_opscope.engines.transformers.meta_model.recurrence import States
from otel_opscope.engines.transformers.meta_model.tally import Tally
from otel_opscope.engines.transformers.meta_model.weights import FormatOf, footprint, weights_of
from otel_opscope.ops.operand import Operand
from otel_opscope.ops.weight_formats import Format

_STATE_DTYPES = ("mamba_ssm_cache_dtype", "mamba_ssm_dtype")


class MetaModel:
    """Builds a model from its config with no weights, and works out the ops of its passes."""

    def __init__(
        self, config: Any, dtype: str, format_of: FormatOf, cache_bits: int | None, *, unties: bool
    ) -> None:
        kind, width = _class_of(config), getattr(torch, dtype).itemsize
        text = config.get_text_config()
        config = text if kind.config_class is type(text) else config
        with torch.device("meta"):
            # Each model has its own function for eager attention, in whose place we put ours.
            model = kind._from_config(
                config, dtype=getattr(torch, dtype), attn_implementation="eager"
            )
        if unties and (head := model.get_output_embeddings()) is not None:
            head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        self._model = model.eval()
        self._text, self._head = _language_part(model)
        if (wanted := self._text.main_input_name) != "input_ids":
            raise ValueError(
                f"it takes {wanted}, and only models that take tokens can be worked out"
            )
        found = Roles(model, times_attention=True).found
        roles = {module: role for module, (_, role) in found.items() if role}
        bricks = {module: role.brick for module, role in roles.items()}
        self._weights = weights_of(model, bricks, Format(dtype, 8 * width), format_of)
        plain = Operand((), dtype, width, width)
        self._tally = Tally(model, roles, self._weights, plain, cache_bits or 8 * width)
        stated = next(filter(None, (getattr(text, name, None) for name in _STATE_DTYPES)), dtype)
        self._widths = width, getattr(getattr(torch, str(stated), None), "itemsize", width)

    def work_out(self, batch: int, context: int) -> tuple[dict[str, Workload], Footprint]:
        """Costs a prefill of `context` tokens and the decode that reaches it; or one forward."""
        text, tally, found = self._text, self._tally, dict[str, Workload]()
        generates = bool(self._head or text.can_generate())
        cache_bytes: int | None = None if generates else 0

        def ids(length: int) -> Tensor:
            return torch.zeros(batch, length, dtype=torch.long, device="meta")

        def run(kind: str, tokens: int, past: int = 0, **inputs: Any) -> dict[str, Any]:
            nonlocal cache_bytes
            tally.begin(past)
            kept = self._call(inputs)
            states = States(text, kept, *self._widths)
            ops = *tally.ops, *states.ops(tokens, has_past=past > 0)
            found[kind] = Workload(kind, ops, batch * tokens)
            if kind == "decode":
                held = states.stored_bytes
                cache_bytes = None if held is None else held + tally.attention.cache_bytes
            return kept

        with tally.listening():
            if not generates:
                run("forward", context, input_ids=ids(context))
            elif text.config.is_encoder_decoder:
                kept = run("prefill", context, input_ids=ids(context), decoder_input_ids=ids(1))
                encoded = text.get_encoder()(input_ids=ids(context))
                run("decode", 1, 1, encoder_outputs=encoded, decoder_input_ids=ids(1), **kept)
            elif run("prefill", context, input_ids=ids(context)):  # some have no cache to decode by
                tally.begin(0)
                kept = self._call({"input_ids": ids(context - 1)}) if context > 1 else {}
                run("decode", 1, context - 1, input_ids=ids(1), **kept)
        return found, footprint(list(self._weights.values()), cache_bytes)

    def _call(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Runs the language part as `generate` would, and returns what that would pass back in."""
        takes = inspect.signature(type(self._text).forward).parameters
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        if self._head or (self._text.can_generate() and not self._text.config.is_encoder_decoder):
            options["use_cache"] = True
        output = self._text(**inputs, **options, return_dict=True)
        if self._head:
            self._head(output[0][:, -1:])
        return {k: v for k, v in output.items() if k in takes or hasattr(v, "get_seq_length")}


def _class_of(config: Any) -> Any:
    if kind := getattr(transformers, (config.architectures or [""])[0], None):
        return kind
    # Encoders such as BERT also have a generating class, which is seldom what is meant.
    encodes = config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    for mapping in (
        transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        {} if encodes else transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no model for the type {config.model_type!r}")


def _language_part(model: Any) -> tuple[Any, Any]:
    """What text goes through, and the head after it if that is not a part of it."""
    text = type(model.config.get_text_config())
    parts = (x for x in model.modules() if isinstance(x, transformers.PreTrainedModel))
    part = next((each for each in parts if type(each.config) is text), model)
    if part is model or part.can_generate():
        return part, None
    if model.config.is_encoder_decoder:  # its encoder may have the same kind of config
        return model, None
    heads = (each for path, each in model.named_modules() if path.endswith("lm_head"))
    return part, next(heads, None)
