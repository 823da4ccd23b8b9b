"""Times and costs a worker's model.

`InputPreparation` is the runner's work before it calls the model, and `Sampling` is the rest of
`sample_tokens`, with any draft model.
"""

import sys
from collections.abc import Iterator
from typing import Any
from weakref import ref

from torch import nn

from otel_opscope.engines.interface import Step
from otel_opscope.engines.torch.eager.bytecode import code_of
from otel_opscope.engines.torch.served.model import ServedModel, ServedPass
from otel_opscope.engines.vllm import layer_costs
from otel_opscope.engines.vllm.batches import features, lengths_in
from otel_opscope.engines.vllm.layers import LIBRARY


class WorkersModel(ServedModel):
    def __init__(self, model: nn.Module, name: str, config: Any, runner: Any = None) -> None:
        compilation = config.compilation_config
        if getattr(getattr(config, "model_config", None), "is_mm_prefix_lm", False):
            masked = (each for each in model.modules() if getattr(each, "use_mm_prefix", False))
            layer_costs.sees_images_whole.update(masked)
        super().__init__(
            model,
            name,
            LIBRARY,
            on_host=config.device_config.device_type == "cpu",
            compiled=bool(compilation.mode or compilation.cudagraph_mode),
            has_draft_model=getattr(runner, "get_draft_model", lambda: None)() is not None,
        )
        self._shows_kernels = getattr(compilation, "backend", "") == "inductor"
        self._bypassed = [ref(each) for each in _called_by_forward(model)]
        if runner and getattr(model, "lora_manager", None) is not None:
            self.adapters = layer_costs.RunnersAdapters(runner, self.costs, self.dtype.itemsize)

    def charge_batch(self, step: Step, scheduled: Any) -> None:
        """Each sequence gets logits, even in the middle of its prompt, and so does each draft."""
        if step.sequences is None:  # without the scheduler's word, we know of no logits
            return
        total = scheduled.total_num_scheduled_tokens
        if step.kind == "decode" and step.sequences == total:
            cached = scheduled.scheduled_cached_reqs.num_computed_tokens
            self.charge_decode(step, cached, step.context_tokens or 0)
        elif scheduled.scheduled_encoder_inputs or "step_cost" in features.given_up:
            return  # an encoder's work is not in the lengths
        else:
            lengths = lengths_in(scheduled)
            features.check("step_cost", sum(new for _, new in lengths), total)
            drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
            self.charge(step, lengths, 0 if step.kind == "forward" else len(lengths) + drafts)
        if self.adapters:
            self.adapters.charge(step, scheduled)

    def begin(self, step: Step, scheduled: Any) -> ServedPass:
        running = self.begin_pass(step, lengths_in(scheduled), scheduled)
        if self.compiled:
            self.time_heads(running)
        if running.plan:
            for each in self._bypassed:
                if (layer := each()) is not None:
                    running.divert(layer, "forward", layer)
        if running.plan or (running.has_bricks and self._shows_kernels):
            with features.trying("input_preparation"):
                context = sys.modules["vllm.forward_context"]
                running.prepare_until(context, "override_forward_context", self.on_host)
        return running


def _called_by_forward(model: nn.Module) -> Iterator[nn.Module]:
    """In a model from transformers, as Llama is, vLLM calls attention's `forward` directly."""
    for block in model.modules():
        layer = block._modules.get("attn")
        is_attention = type(layer).__name__ in ("Attention", "EncoderOnlyAttention")
        if is_attention and code_of(block).mentions("ALL_ATTENTION_FUNCTIONS"):
            yield layer
