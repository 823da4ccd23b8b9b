"""Stands in for vLLM's worker, whose kernels need a GPU. Its model counts: after token N comes N+1.

It builds vLLM's own model and runs it on each batch, as in a profiling run: with no cache, so
that the attention kernel is not called.
"""

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Pending(AsyncModelRunnerOutput):
    def __init__(self, output, wait):
        self._output, self._wait = output, wait

    def get_output(self):
        self._wait()
        return self._output

    def get_kv_connector_output(self):
        return None


class CountingWorker(WorkerBase):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens = {}
        self.issue = self.wait = lambda *_: None
        """Tests put a clock's passing, or a failure, here."""

    def init_device(self):
        self.device, parallel = torch.device("cpu"), self.parallel_config
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )

    def load_model(self, *, load_dummy_weights=False):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def get_model(self):
        return self.model

    def get_supported_tasks(self):
        return ("generate",) if self.model_config.runner_type == "generate" else ("embed",)

    def get_kv_cache_layer_configs(self):
        return get_kv_cache_layer_configs(self.vllm_config)

    def determine_available_memory(self):
        self._forward(8)  # vLLM's profiling run
        return 2**24

    def initialize_from_config(self, kv_cache_config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output):
        cached = {}
        for each in scheduler_output.scheduled_new_reqs:
            self.tokens[each.req_id] = list(each.prefill_token_ids)
            cached[each.req_id] = each.num_computed_tokens
        running = scheduler_output.scheduled_cached_reqs
        cached.update(zip(running.req_ids, running.num_computed_tokens, strict=True))
        if not cached:
            return ModelRunnerOutput(req_ids=[])
        self.issue(scheduler_output)
        self.hidden = self._forward(scheduler_output.total_num_scheduled_tokens)
        self.batch = scheduler_output, cached
        if self.model_config.runner_type == "pooling":
            vectors = [torch.ones(2) for _ in cached]
            return ModelRunnerOutput(req_ids=list(cached), pooler_output=vectors)
        return None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output):
        scheduled, cached = self.batch
        if self.hidden is not None:
            self.model.compute_logits(self.hidden[: len(cached)])
        sampled = []
        for each, length in cached.items():
            tokens, new = self.tokens[each], []
            drafts = scheduled.scheduled_spec_decode_tokens.get(each, [])
            if length + scheduled.num_scheduled_tokens[each] >= len(tokens):
                new = [tokens[-1] + 1]
                while drafts[: len(new)] == new:
                    new.append(new[-1] + 1)
            tokens += new
            sampled.append(new)
        output = ModelRunnerOutput(req_ids=list(cached), sampled_token_ids=sampled)
        self.last = list(cached)
        return Pending(output, lambda: self.wait(scheduled))

    def take_draft_token_ids(self):
        """Of each three drafts, the first is right."""
        drafts = [[self.tokens[each][-1] + 1, 0, 0] for each in self.last]
        return DraftTokenIds(self.last, drafts)

    def _forward(self, rows):
        if self.parallel_config.world_size > 1:  # the CPU's collectives are kernels too
            return None
        with set_forward_context(None, self.vllm_config):
            return self.model(
                input_ids=torch.ones(rows, dtype=torch.long), positions=torch.arange(rows)
            )
