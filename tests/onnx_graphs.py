"""Small ONNX models, whose costs can be worked out by hand."""

import os
from itertools import pairwise

import numpy
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or newer releases report to their makers
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper = onnx.helper
FLOAT, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
VOCABULARY, WIDTH, WIDE = 50, 16, 40
RELEASE = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
needs_profiler = pytest.mark.skipif(RELEASE < (1, 25), reason="it cannot profile a single run")


def random(*shape, dtype="float32"):
    values = numpy.random.default_rng(0).random(shape)
    return (values if "float" in dtype else 100 * values).astype(dtype)


def node(op, inputs, outputs="y", **attributes):
    op, _, domain = op.partition("@")
    return helper.make_node(op, inputs.split(","), outputs.split(","), domain=domain, **attributes)


def graph(nodes, inputs, outputs=("y",), **weights):
    """`inputs` gives each one's element type and shape, or an example."""
    inputs = {
        name: each if type(each) is tuple else (helper.np_dtype_to_tensor_dtype(each.dtype), None)
        for name, each in inputs.items()
    }
    return helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, *each) for name, each in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(each, name) for name, each in weights.items()],
    )


def model(*parts, **weights):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    made = helper.make_model(graph(*parts, **weights), opset_imports=opsets, ir_version=9)
    return made.SerializeToString()


def session(source, threads=1, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def chain(layers=2, width=8):
    """Products of `x` with one square matrix."""
    names = ["x", *(f"x{at}" for at in range(1, layers)), "y"]
    nodes = [node("MatMul", f"{a},w", b) for a, b in pairwise(names)]
    return model(nodes, {"x": (FLOAT, ["batch", width])}, w=random(width, width) / width)


def transformer(*, cached=False):
    """One layer with one head, and no names. With a cache, its keys are also its values."""
    sizes = {"table": (VOCABULARY, WIDTH), "scale": (WIDTH,), "up": (WIDTH, WIDE)}
    sizes |= {"down": (WIDE, WIDTH), "q": (WIDTH, WIDTH), "k": (WIDTH, WIDTH), "o": (WIDTH, WIDTH)}
    inputs = {"input_ids": (INT64, ["b", "s"]), "attention_mask": (INT64, ["b", "t"])}
    inputs |= {"past_key_values.0.key": (FLOAT, ["b", 1, "p", WIDTH])} if cached else {}
    keys = "present.0.key" if cached else "keys"
    nodes = [
        node("Gather", "table,input_ids", "embedded"),
        node("LayerNormalization", "embedded,scale", "x"),
        node("MatMul", "x,q", "q3"),
        node("Unsqueeze", "q3,one", "queries"),
        node("MatMul", "x,k", "k3"),
        node("Unsqueeze", "k3,one", "keys"),
        *[node("Concat", "past_key_values.0.key,keys", keys, axis=2)] * cached,
        node("Transpose", keys, "turned", perm=[0, 1, 3, 2]),
        node("MatMul", "queries,turned", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", f"weights,{keys}", "heads"),
        node("Squeeze", "heads,one", "context"),
        node("MatMul", "context,o", "attended"),
        node("MatMul", "attended,up", "wide"),
        node("Relu", "wide", "active"),
        node("MatMul", "active,down", "narrow"),
        node("Add", "narrow,attended"),
    ]
    weights = {name: random(*shape) for name, shape in sizes.items()}
    return model(nodes, inputs, ("y", keys)[: 1 + cached], one=numpy.array([1]), **weights)


def text(*lengths, width=None, past=None):
    """A row for each length, padded on the left. `past` positions are in the cache."""
    width = width or max(lengths) - (past or 0)
    columns = numpy.arange((past or 0) + width)[::-1]
    mask = numpy.array([columns < each for each in lengths], "int64")
    feed = {"input_ids": numpy.ones((len(lengths), width), "int64"), "attention_mask": mask}
    if past is not None:
        feed["past_key_values.0.key"] = random(len(lengths), 1, past, WIDTH)
    return feed


def transformer_flops(positions, pairs):
    products = 2 * WIDTH * (3 * WIDTH + 2 * WIDE)
    norm, activation, residual = 6 * WIDTH, WIDE, WIDTH
    return positions * (products + norm + activation + residual) + 4 * WIDTH * pairs


def minilm(file="onnx/model.onnx"):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    except Exception as error:
        pytest.skip(f"Xenova/all-MiniLM-L6-v2 cannot be downloaded: {type(error).__name__}")
