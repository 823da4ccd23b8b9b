"""The example server under `opscope run`, at default settings, where torch cannot be imported."""

import json
import subprocess
import sys

import pytest
from commands import ROOT
from launching import Launched, script
from onnx_graphs import minilm, needs_profiler
from otlp_receiver import free_port

pytest.importorskip("uvicorn")
pytest.importorskip("tokenizers")
SERVE = """
    import sys
    sys.modules["torch"] = sys.modules["onnx"] = None
    import uvicorn
    uvicorn.run("onnx_server:app", app_dir=sys.argv[1], port=int(sys.argv[2]), access_log=False)
"""


@needs_profiler
@pytest.mark.parametrize(
    ("file", "name", "dtype"),
    [("model", "", "float32"), ("model_quantized", "/model_quantized", "int8")],
)
def test_tokens_bricks_and_floors_arrive(tmp_path, file, name, dtype):
    minilm(file := f"onnx/{file}.onnx")
    url, examples = f"http://127.0.0.1:{(port := free_port())}", ROOT / "examples"
    settings = {"ONNX_FILE": file, "OPSCOPE_PEAK_BYTES_PER_SECOND": "1e10"}
    with Launched(tmp_path, [*script(tmp_path, SERVE), examples, port], **settings) as server:
        server.wait_for(f"{url}/health")
        options = ["--url", url, "--route", "embeddings", "--requests", "60", "--seconds", "0"]
        command = [sys.executable, examples / "load_generator.py", *options, "--concurrency", "4"]
        totals = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert (totals["requests"], totals["failures"]) == (60, 0)
        labels = {"model": f"Xenova/all-MiniLM-L6-v2{name}"}
        assert server.metric("opscope_tokens_total", **labels) == totals["prompt_tokens"]
        assert server.metric("opscope_brick_flops_total", brick="QkvProjection", dtype=dtype) > 0
        server.stop()
        (row,), dropped = server.saved.steps, server.saved.dropped
    assert (row.count, row.sequences, dropped) == (60, 120, ())
    positions = row.input_tokens + row.padding_tokens
    if row.floored_steps == 60:  # a busy machine makes learning dear, and so puts it off
        assert row.flops == pytest.approx(positions * 6 * 2 * 384 * (4 * 384 + 2 * 1536), rel=0.02)
    assert row.floored_steps > 0
