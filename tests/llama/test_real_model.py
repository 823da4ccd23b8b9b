"""SmolLM2-135M-Instruct as Q4_K_M. `make test-llama` converts it, and names it in SMOLLM_GGUF."""

import os

import pytest
from llama_servers import PEAKS, BareServer, Server, row_of, total

MODEL = os.environ.get("SMOLLM_GGUF")
pytestmark = pytest.mark.skipif(not MODEL, reason="`make test-llama` runs the real model")
# From its config.json.
LAYERS, WIDTH, WIDE, KEYS, VOCABULARY = 30, 576, 1536, 192, 49152


def converse(server):
    messages, answers = [], []
    for question in ("What is the capital of France?", "And of Italy?"):
        messages.append({"role": "user", "content": question})
        answers.append(
            server.post("/v1/chat/completions", messages=messages, max_tokens=12, temperature=0)
        )
        messages.append(answers[-1]["choices"][0]["message"])
    return answers


def test_a_chat(tmp_path):
    with BareServer(tmp_path, MODEL) as bare:
        expected = converse(bare)
    with Server(tmp_path, MODEL, **PEAKS) as server:
        answers = converse(server)
        profile = server.profile()
    assert [each["choices"] for each in answers] == [each["choices"] for each in expected]
    assert "Paris" in answers[0]["choices"][0]["message"]["content"]
    usages = [answer["usage"] for answer in answers]
    assert total(profile.steps, "input_tokens") == sum(each["prompt_tokens"] for each in usages)
    assert total(profile.steps, "output_tokens") == sum(
        each["completion_tokens"] for each in usages
    )
    assert (
        total(profile.steps, "cached_tokens")
        == usages[1]["prompt_tokens_details"]["cached_tokens"]
        > 0
    )

    decode = row_of(profile.steps, model="SmolLM2-135M-Instruct-Q4_K_M", step="decode")
    weights = dict.fromkeys(
        ("GateProjection", "UpProjection", "DownProjection"), LAYERS * WIDTH * WIDE
    )
    weights["QkvProjection"] = LAYERS * WIDTH * (WIDTH + 2 * KEYS)
    weights |= {"OutputProjection": LAYERS * WIDTH * WIDTH, "LmHead": WIDTH * VOCABULARY}
    for name, count in weights.items():
        assert (
            row_of(profile.bricks, step="decode", name=name).flops == 2 * count * decode.represented
        )
    assert decode.bytes / decode.count == pytest.approx(os.path.getsize(MODEL), rel=0.05)
    assert decode.floored_steps == decode.count
