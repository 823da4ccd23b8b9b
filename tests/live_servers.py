"""Starts a real model server under `opscope run`, on a small model with random weights."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from otlp_receiver import Receiver
from prometheus_client.parser import text_string_to_metric_families

LAYERS, HIDDEN, WIDE, HEADS, KEY_HEADS, HEAD, VOCABULARY = 2, 128, 192, 4, 2, 32, 256
RANK = 4
PEAK_FLOPS, PEAK_BYTES = 1e12, 1e11
_START_SECONDS = 500


def make_model(folder, family="Llama", **changes):
    """Saves it with a tokenizer whose words are `t0` to `t255`, and returns it as the oracle."""
    import tokenizers
    import torch
    import transformers

    config = {
        "hidden_size": HIDDEN,
        "intermediate_size": WIDE,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
        "initializer_range": 0.1,
    }
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**config | changes)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"t{id}": id for id in range(VOCABULARY)}, "t0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def save_adapter(folder):
    """A LoRA adapter that changes nothing, on the attention's output alone."""
    import torch
    from safetensors.torch import save_file

    folder.mkdir()
    config = {"r": RANK, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.{}.self_attn.o_proj.lora_{}.weight"
    shapes = {"A": (RANK, HEADS * HEAD), "B": (HIDDEN, RANK)}
    weights = {name.format(at, x): torch.zeros(shapes[x]) for at in range(LAYERS) for x in shapes}
    save_file(weights, folder / "adapter_model.safetensors")


def greedy(model, prompt, count, **options):
    import torch

    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return [f"t{id}" for id in ids[0, len(prompt) :].tolist()]


class Samples(dict):
    """A scrape. Calling it adds up the series of one name that have these labels."""

    def __call__(self, name, **labels):
        wanted = set(labels.items())
        return sum(n for (each, has), n in self.items() if each == name and wanted <= has)

    def __sub__(self, earlier):
        return Samples({key: value - earlier.get(key, 0) for key, value in self.items()})


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    our_port: int
    log: Path
    saved: Path
    receiver: Receiver
    peak_bytes = PEAK_BYTES

    def open(self, path, body=None, port=None, **headers):
        request = urllib.request.Request(
            f"http://127.0.0.1:{port or self.port}{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json", **headers},
        )
        return urllib.request.urlopen(request, timeout=300)

    def complete(self, prompt, count, **options):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": count, "temperature": 0}
        with self.open("/v1/completions", body | options) as response:
            return json.load(response)

    def complete_together(self, asked):
        with ThreadPoolExecutor(len(asked)) as pool:
            return list(pool.map(lambda each: self.complete(*each), asked))

    def scrape(self):
        """The server's own metrics and ours, once it has been idle for a moment."""
        earlier, deadline = None, time.monotonic() + 60
        while time.monotonic() < deadline:
            ours = self._scrape(self.our_port)
            steps = ours("opscope_step_duration_seconds_count")
            if steps == earlier and not ours("opscope_requests_active"):
                return Samples(ours | self._scrape(self.port))
            earlier = steps
            time.sleep(0.3)
        raise TimeoutError("the server never became idle")

    def stop(self, number=signal.SIGTERM):
        """Returns the profile that was saved. Ctrl-C goes to every process, as from a terminal."""
        import otel_opscope

        (os.killpg if number == signal.SIGINT else os.kill)(self.process.pid, number)
        self.process.wait(120)
        return otel_opscope.load(self.saved)

    def _scrape(self, port):
        with self.open("/metrics", port=port) as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return Samples({(x.name, frozenset(x.labels.items())): x.value for x in samples})

    def _wait_until_ready(self, path):
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), self.open(path):
                return
            time.sleep(0.5)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-3000:]}")


@contextmanager
def serving(command, folder, ready="/health", **environment):
    """`command` gets a host and a port."""
    port, our_port, log, saved = _free_port(), _free_port(), folder / "log", folder / "saved.json"
    run = [sys.executable, "-m", "otel_opscope", "run", "--port", our_port, "--save", saved, "--"]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "DO_NOT_TRACK": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "OPSCOPE_PEAK_FLOPS_PER_SECOND": str(PEAK_FLOPS),
        "OPSCOPE_PEAK_BYTES_PER_SECOND": str(PEAK_BYTES),
        "VLLM_NO_USAGE_STATS": "1",
        **environment,
    }
    with Receiver() as receiver, log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, (*run, *command, "--host", "127.0.0.1", "--port", port))],
            env=environment | receiver.environment,
            cwd=folder,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            server = Server(process, port, our_port, log, saved, receiver)
            server._wait_until_ready(ready)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]
