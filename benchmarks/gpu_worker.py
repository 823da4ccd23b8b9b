"""A process with its own Llama on the GPU. It works when asked, and is frozen otherwise.

Freezing keeps its background threads in its own turns. A process for each arm keeps what a profiler
leaves behind out of the others.
"""

import multiprocessing
import os
import signal
import time
from contextlib import nullcontext
from multiprocessing.connection import Connection
from typing import Any

import torch

import otel_opscope as opscope
from benchmarks.gpu_model import ACTIVITIES, BATCH, CONTEXT, Decoder


class Arm:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        self.decoder, self.is_watched = Decoder(), False
        self.decoder.eager()
        self.graph = self.decoder.capture()

    def watch(self, **settings: Any) -> None:
        opscope.uninstrument(self.decoder.model)
        opscope.shutdown()
        opscope.reset()
        opscope.start(device_timing="full", **settings)
        opscope.instrument(self.decoder.model, "llama")
        self.graph, self.is_watched = self.decoder.capture(), True

    def shut_down(self) -> None:
        """The model stays instrumented, so `shutdown()` alone must end device timing."""
        opscope.shutdown()
        self.is_watched = False

    def seconds(self, mode: str, steps: int, profiled: bool = False) -> float:
        shapes = mode == "eager"
        peer = torch.profiler.profile(activities=ACTIVITIES, record_shapes=shapes)
        with peer if profiled else nullcontext():
            start = time.perf_counter()
            for _ in range(steps):
                self._step(self.decoder.eager if mode == "eager" else self.graph.replay)
            return time.perf_counter() - start

    def bricks(self, mode: str, steps: int = 40) -> tuple[dict[str, float], dict[str, int]]:
        """Our time for each brick in one step, and what we dropped."""
        self.watch(trace_every=4)
        self.seconds(mode, 9)
        opscope.flush(10)
        opscope.reset()
        self.seconds(mode, steps + 1)
        opscope.flush(10)
        found, profile = {}, opscope.snapshot()
        for row in (each for each in profile.bricks if each.clock == "device"):
            found[row.name] = found.get(row.name, 0) + row.total_ns / profile.steps[0].represented
        return found, self.dropped()

    def dropped(self) -> dict[str, int]:
        return {f"{row.what} {row.reason}": row.count for row in opscope.snapshot().dropped}

    def detailed(self) -> int:
        return sum(row.detailed for row in opscope.snapshot().steps)

    def kernel_ns(self) -> Any:
        return self.decoder.kernel_ns(self.graph)

    def tokens(self) -> dict[str, Any]:
        decoder, found = self.decoder, {"graph": []}
        for name in ("greedy", "sampled"):
            torch.manual_seed(1)
            options = {"do_sample": name == "sampled", "max_new_tokens": 24, "pad_token_id": 0}
            found[name] = decoder.model.generate(decoder.prompt[:, :16], **options).tolist()
        decoder.tokens.fill_(3)
        for _ in range(24):
            self._step(self.graph.replay)
            found["graph"].append(decoder.tokens.tolist())
        return found

    def many_graphs(self, count: int) -> tuple[int, float]:
        """The bytes that the device loses to them once each has run, and the seconds to capture."""
        free, pool, start = self._free_bytes(), torch.cuda.graph_pool_handle(), time.perf_counter()
        graphs = [self.decoder.capture(pool) for _ in range(count)]
        seconds = time.perf_counter() - start
        for graph in graphs:
            for _ in range(4):
                self._step(graph.replay)
        opscope.flush(10)
        return free - self._free_bytes(), seconds

    def _free_bytes(self) -> int:
        """With what torch's allocator holds, none of which is ours."""
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    def _step(self, issue: Any) -> None:
        load = {"model": "llama", "sequences": BATCH, "context_tokens": BATCH * (CONTEXT + 1)}
        with opscope.step("decode", **load) if self.is_watched else nullcontext():
            issue()
            torch.cuda.synchronize()


def _serve(connection: Connection) -> None:
    arm = Arm()
    while True:
        name, args, kwargs = connection.recv()
        connection.send(getattr(arm, name)(*args, **kwargs))


class Worker:
    """`worker("seconds", ...)` calls that method of its `Arm`."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def __call__(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        os.kill(self._process.pid, signal.SIGCONT)
        self._connection.send((name, args, kwargs))
        answer = self._connection.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.join()
