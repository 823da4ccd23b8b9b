"""A small embedding server with an OpenAI-style route. It knows nothing of opscope.

pip install fastapi uvicorn sentence-transformers
opscope run -- uvicorn --app-dir examples embedding_server:app --workers 2
python examples/load_generator.py --route embeddings
"""

import os
import threading

from fastapi import FastAPI
from pydantic import BaseModel, Field
from sentence_transformers import SentenceTransformer

MODEL = os.environ.get("EMBEDDING_MODEL", "sentence-transformers/all-MiniLM-L6-v2")

model = SentenceTransformer(MODEL)
# Each call sets the tokenizer's padding, so two threads must not use it at once.
model_lock = threading.Lock()
app = FastAPI()


class Texts(BaseModel):
    input: str | list[str] = Field(min_length=1)


@app.get("/health")
def health():
    return {"status": "ok"}


@app.post("/v1/embeddings")
def embeddings(body: Texts):
    texts = [body.input] if isinstance(body.input, str) else body.input
    with model_lock:
        vectors = model.encode(texts)
        tokens = sum(map(len, model.tokenizer(texts, truncation=True)["input_ids"]))
    return {
        "object": "list",
        "model": MODEL,
        "data": [
            {"object": "embedding", "index": index, "embedding": vector.tolist()}
            for index, vector in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
