"""Our time on a batching server's thread in a plain decode step, and for each further sequence.

Our real hooks are put on stand-ins for vLLM and SGLang, which make the servers' records and run an
MLP whose 4 MB of weights empty the processor's nearer caches. The MLP's own time is taken off.
Run with the Python of `.venv-vllm` or `.venv-sglang`, it measures that real scheduler too.
SGLang's own Python takes over 1 ms a step and varies by more than we add, so it is measured twice:
with that time taken off too, and whole, which also holds the caches that we cool and rare steps.
"""

import argparse
import os
import sys
import time
from array import array
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace as Record
from typing import Any

import torch
from torch import nn

import otel_opscope as opscope
from benchmarks.exporting import exporting
from benchmarks.pairing import Ratio, difference, in_turns, judged
from otel_opscope.core.patches import held_patches
from otel_opscope.engines.sglang import hooks as sglang_hooks
from otel_opscope.engines.sglang.engine import SchedulerWatcher
from otel_opscope.engines.sglang.model import RunnersModel
from otel_opscope.engines.torch.served import whole_cost
from otel_opscope.engines.vllm import hooks

FEW, MANY, PROMPT = 16, 256, 8
TARGET_US, TARGET_EACH_US = 50, 0.5
STEPS_A_TURN = 4
TESTS = Path(__file__).parent.parent / "tests"


class Work:
    """The model's part of a step."""

    def __init__(self) -> None:
        layers = (each for _ in range(4) for each in (nn.Linear(512, 512), nn.ReLU()))
        self.model, self._row, self.seconds = nn.Sequential(*layers), torch.ones(1, 512), 0.0

    def __call__(self, *_: object) -> None:
        self.inside(self.model, self._row)

    def inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls something whose time is to be taken off."""
        before, start = self.seconds, time.perf_counter()
        result = function(*args, **kwargs)
        self.seconds = before + time.perf_counter() - start
        return result

    def outside(self, step: Callable[[], object]) -> float:
        """Microseconds a step. One comes first, as it would in service."""
        step()
        start, self.seconds = time.perf_counter(), 0.0
        for _ in range(STEPS_A_TURN):
            step()
        return (time.perf_counter() - start - self.seconds) * 1e6 / STEPS_A_TURN


class VllmScheduler:
    def __init__(self) -> None:
        self.requests: dict[str, Any] = {}
        self._length = 0

    def add_request(self, request: Any) -> None:
        self.requests[request.request_id] = request

    def schedule(self, throttles: bool) -> Any:
        ids, new = list(self.requests), 1 if self._length else PROMPT
        cached, self._length = self._length, self._length + new
        admitted = Record(num_computed_tokens=0, prefill_token_ids=[0] * PROMPT)
        return Record(
            scheduled_new_reqs=[] if cached else [Record(req_id=x, **vars(admitted)) for x in ids],
            scheduled_cached_reqs=Record(
                req_ids=ids * bool(cached), num_computed_tokens=[cached] * len(ids) * bool(cached)
            ),
            num_scheduled_tokens=dict.fromkeys(ids, new),
            total_num_scheduled_tokens=new * len(ids),
            scheduled_spec_decode_tokens={},
            scheduled_encoder_inputs={},
            finished_req_ids=set(),
            preempted_req_ids=set(),
        )

    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        ids = scheduled.num_scheduled_tokens
        outputs = [Record(request_id=id, new_token_ids=[1], finish_reason=None) for id in ids]
        return {0: Record(outputs=outputs)}

    def get_request_counts(self) -> tuple[int, int]:
        return len(self.requests), 0

    get_kv_cache_usage = finish_requests = shutdown = staticmethod(lambda: 0.5)


def vllm_stand_in(work: Work, sequences: int, is_ours: bool) -> Callable[[], object]:
    """With one GPU's defaults: the next batch is issued before the last one's result is taken."""

    class Wrapper:
        worker = Record(rank=0, get_model=lambda: work.model)
        vllm_config = Record(
            model_config=Record(served_model_name=f"vllm {sequences}", runner_type="generate"),
            compilation_config=Record(mode=3),
            device_config=Record(device_type="cpu"),
            parallel_config=Record(
                tensor_parallel_size=1, pipeline_parallel_size=1, prefill_context_parallel_size=1
            ),
        )

        def execute_model(self, scheduled: Any) -> None:
            work()

        def sample_tokens(self, grammar: None) -> object:
            return self

    scheduler, wrapper, issued = VllmScheduler(), Wrapper(), []
    if is_ours:
        Wrapper.execute_model = hooks._executing(Wrapper.execute_model)
        Wrapper.sample_tokens = hooks._sampling(Wrapper.sample_tokens)
        hooks.SchedulerWatcher(scheduler, wrapper.vllm_config, hooks._worker_of(wrapper), False)
    unset = dict.fromkeys(("trace_headers", "pooling_params", "resumable"))
    for id in range(sequences):
        known = {"num_prompt_tokens": PROMPT, "arrival_time": time.time(), "is_finished": bool}
        scheduler.add_request(Record(request_id=f"cmpl-{id:016x}", **known, **unset))

    def step() -> None:
        wrapper.execute_model(scheduled := scheduler.schedule(False))
        issued.append((scheduled, wrapper.sample_tokens(None)))
        if len(issued) > 1:
            scheduler.update_from_output(*issued.pop(0))

    return step


class SglangScheduler:
    device, is_generation, forward_ct, waiting_queue = "cpu", True, 0, ()
    request_retirer = Record(send_abort_output=print)
    pool_stats_observer = Record(get_pool_stats=lambda: Record(get_max_pool_usage=float))
    _DECODE = Record(is_decode=lambda: True)

    def __init__(self, work: Work, requests: list[Any]) -> None:
        self._work, self._requests = work, requests

    def get_next_batch_to_run(self, running_batch: None, last_batch: None) -> Any:
        lengths = torch.full([len(self._requests)], PROMPT + self.forward_ct)
        return Record(reqs=self._requests[:], forward_mode=self._DECODE, seq_lens_cpu=lengths)

    def run_batch(self, batch: Any) -> None:
        self.forward_ct = batch.forward_iter = self.forward_ct + 1
        self._work()

    def process_batch_result(self, batch: Any, result: None) -> None:
        for request in batch.reqs:
            request.output_ids.append(1)


class _Runner:
    device, kv_cache_dtype, forward = "cpu", torch.float32, None


def sglang_stand_in(work: Work, sequences: int, is_ours: bool) -> Callable[[], object]:
    known = {"origin_input_ids": [], "sampling_params": Record(max_new_tokens=10**9)}
    requests = [
        Record(rid=f"{id:032x}", output_ids=array("q"), finished_reason=None, **known)
        for id in range(sequences)
    ]
    scheduler, issued = SglangScheduler(work, requests), []
    if is_ours:
        scheduler.runner, name = _Runner(), f"sglang {sequences}"
        scheduler.runner.model = work.model
        watcher = SchedulerWatcher(scheduler, name, RunnersModel(scheduler.runner, name))
        for request in requests:
            request.time_stats = Record()
            watcher.add(request)

    def step() -> None:
        batch = scheduler.get_next_batch_to_run(running_batch=None, last_batch=None)
        issued.append((batch, scheduler.run_batch(batch)))
        if len(issued) > 1:
            scheduler.process_batch_result(*issued.pop(0))

    return step


def stand_in_arms(make: Any, work: Work, sequences: int) -> dict[str, Callable[[], float]]:
    arms = ("ours", "bare", "control")
    return {arm: partial(work.outside, make(work, sequences, arm == "ours")) for arm in arms}


def real_vllm_arms(work: Work, sequences: int) -> dict[str, Callable[[], float]]:
    """One engine, with the tests' worker."""
    import real_engines
    from live_servers import make_model

    with TemporaryDirectory() as folder:
        make_model(folder, max_position_embeddings=2**16)
        options = {"max_num_seqs": MANY, "num_gpu_blocks_override": 2**18, "max_model_len": 2**16}
        config = real_engines.config_for(folder, async_scheduling=True, **options)
        engine = real_engines.LLMEngine.from_vllm_config(config, disable_log_stats=True)
    real_engines.worker_of(engine)._forward = work
    for id in range(sequences):
        real_engines.ask(engine, str(id), PROMPT, 2**16 - PROMPT)
    core = engine.engine_core.engine_core
    for _ in range(50):
        core.step_fn()

    def turn() -> float:
        while core.batch_queue:  # a batch must end in the arm that began it
            future, scheduled, _ = core.batch_queue.pop()
            vars(scheduled).setdefault("_opscope_batch")
            core.scheduler.update_from_output(scheduled, future.result())
        core.step_fn()
        return work.outside(core.step_fn)

    return with_and_without("vllm", turn)


@cache
def real_sglang_scheduler() -> Any:
    """SGLang allows a process only one, so it serves both sizes of batch."""
    from live_servers import make_model
    from sglang.srt import plugins, runtime_context, server_args
    from sglang.srt.managers.scheduler import Scheduler

    plugins.load_plugins()
    with TemporaryDirectory() as folder:
        make_model(folder, max_position_embeddings=2**16, num_hidden_layers=1)
        options = "--device=cpu --attention-backend=torch_native --dtype=float32 --log-level=error"
        options += (
            f" --max-total-tokens={2**21} --max-running-requests={MANY} --grammar-backend=none"
        )
        options += " --disable-overlap-schedule --schedule-conservativeness=0.01"
        chosen = server_args.prepare_server_args(["--model-path", folder, *options.split()])
        chosen.resolve_once()
        ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        runtime_context.publish(chosen, role="scheduler", ranks=ranks)
        scheduler = Scheduler(chosen, server_args.PortArgs.init_new(chosen))
    scheduler.ipc_channels.send_to_detokenizer.send_output = lambda *_: None
    for name in ("get_next_batch_to_run", "run_batch", "process_batch_result"):
        setattr(scheduler, name, partial(_call_theirs, scheduler, getattr(scheduler, name)))
    sglang_hooks._watch(scheduler)
    return scheduler


def _call_theirs(scheduler: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    return scheduler.through(method, *args, **kwargs)


def real_sglang_arms(is_whole: bool, work: Work, sequences: int) -> dict[str, Callable[[], float]]:
    """One scheduler, with the MLP in place of its model's layers."""
    scheduler = real_sglang_scheduler()
    scheduler.through = (Work() if is_whole else work).inside
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput as Asked
    from sglang.srt.sampling.sampling_params import SamplingParams

    def forward(ids: Any, positions: Any, batch: Any, **_: object) -> Any:
        work()
        return LogitsProcessorOutput(next_token_logits=torch.zeros(batch.batch_size, 256))

    def step() -> None:
        last = {"running_batch": scheduler.running_batch, "last_batch": scheduler.last_batch}
        plan = scheduler.get_next_batch_to_run(**last)
        scheduler.running_batch, batch = plan.running_batch, plan.batch_to_run
        scheduler.process_batch_result(batch, scheduler.run_batch(batch))
        scheduler.last_batch = batch

    scheduler.tp_worker.model_runner.model.forward = forward
    unset = dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids"))
    unset |= dict.fromkeys(("return_logprob", "token_ids_logprob", "stream"))
    for request in scheduler.running_batch.reqs[sequences:]:
        request.sampling_params.max_new_tokens = 1
    for id in range(len(scheduler.running_batch.reqs), sequences):
        (limits := SamplingParams(max_new_tokens=60_000, temperature=0)).normalize(None)
        given = {"input_ids": array("q", range(PROMPT)), "sampling_params": limits, **unset}
        scheduler.handle_generate_request(
            Asked(rid=str(id), logprob_start_len=-1, top_logprobs_num=0, **given)
        )
    for _ in range(50):
        step()
    assert len(scheduler.running_batch.reqs) == sequences
    return with_and_without("sglang", partial(work.outside, step))


def with_and_without(server: str, turn: Callable[[], float]) -> dict[str, Callable[[], float]]:
    """Arms for a real scheduler. Our hooks are in place for our turns only."""
    patches = [each for each in held_patches() if each.purpose == server]

    def bare() -> float:
        for patch in patches:
            patch.release()
        microseconds = turn()
        for patch in patches:
            patch.hold()
        return microseconds

    return {"ours": turn, "bare": bare, "control": bare}


def measure(title: str, arms_for: Any, seconds: float) -> None:
    found = {}
    for sequences in (FEW, MANY):
        times = in_turns(arms_for(Work(), sequences), seconds)
        found[sequences] = ours = difference(times["ours"], times["bare"])
        control = difference(times["control"], times["bare"])
        print(f"{title}, {sequences} sequences: {ours:.1f} µs a step; control {control:.1f}")
    (few, many), more = found.values(), MANY - FEW
    each = Ratio(*((a - b) / more for a, b in zip(many, (few[0], few[2], few[1]), strict=True)))
    print(f"  at most {TARGET_US} µs for {FEW}: {judged(few, TARGET_US)}")
    print(f"  each further one: {each:.2f} µs; at most {TARGET_EACH_US}: ", end="")
    print(judged(each, TARGET_EACH_US), flush=True)


def _as_if_known(costs: Any, *_: object) -> None:
    """An MLP is no language model, but its steps are to be charged as one's are."""
    costs.learnt_for = True
    costs.costs.set_linear([1.0] * 7, [1.0] * 7, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="for each size of batch")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with exporting():
        opscope.start()
        learn, whole_cost.ServedCosts.learn = whole_cost.ServedCosts.learn, _as_if_known
        for title, make in (("vLLM", vllm_stand_in), ("SGLang", sglang_stand_in)):
            measure(f"a stand-in for {title}", partial(stand_in_arms, make), seconds)
        whole_cost.ServedCosts.learn = learn
        os.environ.update(OPSCOPE_ATTACH="1", GLOO_SOCKET_IFNAME="lo")
        os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_LOGGING_LEVEL="ERROR")
        if find_spec("sglang"):
            sys.path += [str(TESTS / "sglang/on_cpu"), str(TESTS)]
            os.environ.update(SGLANG_HOST_IP="127.0.0.1", SGLANG_USE_CPU_ENGINE="1")
            os.environ.update(TORCHDYNAMO_DISABLE="1")
            measure("SGLang's own scheduler", partial(real_sglang_arms, False), seconds)
            measure("the same, whole", partial(real_sglang_arms, True), 3 * seconds)
        elif find_spec("vllm"):
            sys.path += [str(TESTS / "vllm"), str(TESTS)]
            os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
            measure("vLLM's own engine", real_vllm_arms, 3 * seconds)
        if dropped := [x for x in opscope.snapshot().dropped if "span" not in x.what]:
            print(f"dropped: {dropped}")
        opscope.shutdown()


if __name__ == "__main__":
    main()
