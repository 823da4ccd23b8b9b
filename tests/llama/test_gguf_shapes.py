"""`opscope shapes --model FILE.gguf`. Sizes are checked against llama.cpp's own `gguf` package."""

import json
import random
import subprocess
import sys

import pytest
from commands import run
from tiny_gguf import (
    CHOSEN,
    EXPERTS,
    HEAD,
    HEADS,
    KEY_HEADS,
    LAYERS,
    QKV,
    VOCABULARY,
    WIDE,
    WIDTH,
    WINDOW,
    q8_bytes,
    write_model,
)

from otel_opscope.formats import gguf as ours

gguf = pytest.importorskip("gguf")
ATTENTION = QKV + WIDTH * WIDTH


def shapes(path, *options):
    outcome = run("shapes", "--model", path, "--context", 100, "--format", "json", *options)
    assert (outcome.status, outcome.err) == (0, "")
    return json.loads(outcome.out)


def brick(found, name):
    return next(row for row in found["bricks"] if row["name"] == name)


def test_the_best_rate_of_a_dense_model(gguf_file):
    found, tensors = (
        shapes(gguf_file(), "--device", "H100 PCIe"),
        gguf.GGUFReader(gguf_file()).tensors,
    )
    assert found["weight_bytes"] == sum(each.n_bytes for each in tensors)
    assert found["parameters"] == sum(each.n_elements for each in tensors)
    assert found["cache_bytes"] == (cache := 100 * LAYERS * 2 * KEY_HEADS * HEAD * 2)
    weights = LAYERS * (ATTENTION + 3 * WIDTH * WIDE) + WIDTH * VOCABULARY
    assert found["total_flops"] == 2 * weights + LAYERS * 4 * HEAD * HEADS * 100
    assert 0 < found["total_bytes"] - q8_bytes(weights) - cache < 12_000  # activations
    assert found["best_tokens_per_second"] == pytest.approx(2e12 / found["total_bytes"])
    pairs = brick(found["prefill"], "FusedAttention")["flops"] / (LAYERS * 4 * HEAD * HEADS)
    assert pairs == 100 * 101 / 2


def test_experts_windows_and_encoders(gguf_file):
    found = shapes(gguf_file("moe", experts=EXPERTS))
    assert brick(found, "MoeExperts")["flops"] == LAYERS * CHOSEN * 3 * 2 * WIDTH * WIDE
    idle = LAYERS * (EXPERTS - CHOSEN) * 3 * WIDTH * WIDE
    assert found["parameters"] - found["active_parameters"] == idle
    found = shapes(gguf_file("gemma", family="gemma2"))
    assert brick(found, "FusedAttention")["flops"] == 4 * HEAD * HEADS * (WINDOW + 100)
    assert brick(found, "LmHead")["flops"] == 2 * WIDTH * VOCABULARY  # which is tied
    found = shapes(gguf_file("bert", family="bert"))
    assert brick(found["forward"], "FusedAttention")["flops"] == LAYERS * 4 * HEAD * HEADS * 100**2


def test_what_the_header_does_not_tell_is_partial(gguf_file, tmp_path):
    unknown = tmp_path / "unknown.gguf"
    unknown.write_bytes(
        gguf_file("gemma", family="gemma2").read_bytes().replace(b"gemma2", b"gemma9")
    )
    found = shapes(unknown, "--device", "H100 PCIe")
    assert (found["uncosted"], found["best_tokens_per_second"]) == (["FusedAttention"], None)
    assert shapes(unknown, "--context", WINDOW)["partial"] is False


def test_other_forms_of_the_same_model(gguf_file, tmp_path):
    whole, reader = shapes(gguf_file()), gguf.GGUFReader(gguf_file())
    (blob := tmp_path / "sha256-00").write_bytes(gguf_file().read_bytes()[: reader.data_offset])
    write_model(tmp_path / "parts.gguf", split_max_tensors=8)
    swapped = write_model(tmp_path / "swapped.gguf", endianess=gguf.GGUFEndian.BIG)
    for path in (blob, tmp_path / "parts-00002-of-00003.gguf", swapped):
        assert shapes(path) | {"model": ""} == whole | {"model": ""}


def test_it_needs_no_torch(gguf_file):
    source = (
        "import sys; sys.modules['torch'] = None; from otel_opscope.cli.shapes import main; main()"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", source, "--model", gguf_file()], text=True
    )
    assert "as q8_0" in printed


def test_every_types_size_is_ggmls():
    known = {
        kind.value: (kind.name.lower(), *gguf.GGML_QUANT_SIZES[kind])
        for kind in gguf.GGMLQuantizationType
    }
    del known[gguf.GGMLQuantizationType.Q8_1]  # no file has it, and the package's size is outdated
    assert known.items() <= {k: (v[0].lower(), *v[1:]) for k, v in ours._TYPES.items()}.items()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:300], "ends inside its header, at byte 300"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "claims over"),
        (lambda data: data.replace(b"token_embd", b"other_embd"), "not a language model"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(gguf_file, tmp_path, damage, cause):
    (path := tmp_path / "bad.gguf").write_bytes(damage(gguf_file().read_bytes()))
    outcome = run("shapes", "--model", path)
    assert (outcome.status, outcome.err.count("\n"), cause in outcome.err) == (2, 1, True)


def test_no_damage_to_a_header_gives_a_traceback(gguf_file, tmp_path):
    header, draw = (
        gguf_file().read_bytes()[: gguf.GGUFReader(gguf_file()).data_offset],
        random.Random(0),
    )
    statuses = set()
    for _ in range(150):
        at = draw.choice([draw.randrange(500), -draw.randrange(2, 1300)])
        (path := tmp_path / "bad.gguf").write_bytes(
            header[:at] + draw.randbytes(1) + header[at + 1 :]
        )
        statuses.add(run("shapes", "--model", path, "--device", "H200").status)
    assert statuses == {0, 2}
