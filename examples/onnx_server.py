"""A small embedding server on ONNX Runtime, with no torch. It knows nothing of opscope.

pip install fastapi uvicorn onnxruntime tokenizers huggingface-hub
opscope run -- uvicorn --app-dir examples onnx_server:app
python examples/load_generator.py --route embeddings

For int8 weights, set ONNX_FILE=onnx/model_quantized.onnx.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or newer releases report to their makers

import numpy
import onnxruntime
from fastapi import FastAPI
from huggingface_hub import hf_hub_download
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

MODEL, FILE = "Xenova/all-MiniLM-L6-v2", os.environ.get("ONNX_FILE", "onnx/model.onnx")

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_padding()
session = onnxruntime.InferenceSession(hf_hub_download(MODEL, FILE))
app = FastAPI()


class Texts(BaseModel):
    input: str | list[str] = Field(min_length=1)


@app.get("/health")
def health():
    return {"status": "ok"}


@app.post("/v1/embeddings")
def embeddings(body: Texts):
    encoded = tokenizer.encode_batch([body.input] if isinstance(body.input, str) else body.input)
    ids = numpy.array([each.ids for each in encoded])
    mask = numpy.array([each.attention_mask for each in encoded])
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": numpy.zeros_like(ids)}
    sums = (session.run(None, feed)[0] * mask[..., None]).sum(1)
    vectors, tokens = sums / numpy.linalg.norm(sums, axis=1, keepdims=True), int(mask.sum())
    return {
        "object": "list",
        "model": MODEL,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector.tolist()}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
