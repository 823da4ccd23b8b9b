"""Embeds the same sentences with all-MiniLM-L6-v2, to compare engines with `opscope diff`.

opscope run --save eager.json -- python examples/three_engines.py eager
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

MODEL, AS_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["Which operation does the time go to, and what does the hardware allow?"] * 4


def with_torch(*, compiled: bool) -> Callable[[], Any]:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    model = torch.compile(model) if compiled else model
    given = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, return_tensors="pt")
    return torch.no_grad()(lambda: model(**given))


def with_onnx() -> Callable[[], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or newer releases report to their makers
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))  # as torch reads it
    session = onnxruntime.InferenceSession(hf_hub_download(AS_ONNX, "onnx/model.onnx"), options)
    given = dict(AutoTokenizer.from_pretrained(MODEL)(SENTENCES, return_tensors="np"))
    return lambda: session.run(None, given)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=("eager", "compiled", "onnx"))
    parser.add_argument("--batches", type=int, default=300)
    options = parser.parse_args()
    is_onnx = options.engine == "onnx"
    embed = with_onnx() if is_onnx else with_torch(compiled=options.engine == "compiled")
    for _ in range(options.batches):
        embed()
