"""`opscope shapes`: a roofline from shapes alone, of an example graph or of a model's config."""

import argparse
import json
import sys
from dataclasses import asdict
from math import inf, isfinite
from typing import Any

from otel_opscope.cli.diagnostics import require
from otel_opscope.cli.options import DTYPES, between, dtype_named
from otel_opscope.cli.shapes.gguf_model import GgufModel
from otel_opscope.data.profile import Peaks
from otel_opscope.data.workload import Footprint, Workload
from otel_opscope.formats.gguf import is_gguf
from otel_opscope.ops.allowance import free_bytes
from otel_opscope.ops.datasheets import DATA_SHEETS, memory_bytes
from otel_opscope.ops.example_graphs import LAYERS, example_ops
from otel_opscope.ops.peaks import PeakFinder
from otel_opscope.report.layout import as_text, plural, printable, scaled
from otel_opscope.report.shapes import figures, memory_figures, memory_lines, shapes_lines
from otel_opscope.runtime.settings import read_settings

_MAX_LAYERS, _DEFAULT_LAYERS, _DEFAULT_CONTEXT = 10_000, 6, 1024
_Subject = tuple[dict[str, Workload], dict[str, Any], Footprint | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    graphs = f"[LAYERS] [{'|'.join(LAYERS)}]"
    add("graph", nargs="*", metavar="GRAPH", help=f"{graphs}; default: 6 transformer")
    add(
        "--model",
        metavar="ID",
        help="a Hugging Face id, a config.json or its folder, or a GGUF file",
    )
    add("--batch", type=between(1, 2**16), help="the model's sequences; default: 1")
    add("--context", type=between(1, 2**24), help=f"tokens in each; default: {_DEFAULT_CONTEXT}")
    add("--dtype", help=f"the model's: {', '.join(DTYPES)} (the default: what its config says)")
    add("--device", help="cpu, or an accelerator such as 'H100 PCIe', for its roofs")
    add("--format", type=str.lower, choices=("text", "json"), default="text")


def run(chosen: argparse.Namespace) -> int:
    device = _device_named(chosen.device) if chosen.device else ""
    passes, facts, footprint = _model(chosen) if chosen.model else _example(chosen)
    dtype = str(facts.get("dtype", "float32"))
    settings = read_settings({})
    finder = PeakFinder(settings.peak_flops_per_second, settings.peak_bytes_per_second)
    peaks = _peaks(finder, device, dtype)
    narrow = {op.dtype for each in passes.values() for op in each.ops if op.dtype}
    faster = _faster_peaks(finder, peaks, device, narrow)
    # A CPU's integer units beat its float32 roof, by a factor that we have not measured.
    roofless = narrow - faster.keys() if device == "cpu" and is_gguf(chosen.model or "") else set()
    rates = faster | dict.fromkeys(roofless, inf)
    found = {kind: figures(workload, peaks, rates) for kind, workload in passes.items()}
    memory = memory_figures(footprint, _memory_of(device)) if footprint else {}
    if chosen.format == "json":
        # The last pass is also at the top, so that every answer has the same keys there.
        whole = {**facts, "device": peaks and asdict(peaks), **memory, **list(found.values())[-1]}
        print(json.dumps({**whole, **found} if chosen.model else whole, indent=2))
        return 0
    blocks = [shapes_lines(each) for each in found.values()]
    if chosen.model:
        title = "{model}: batch {batch}, context {context}, {dtype}".format(**facts)
        blocks.insert(0, [printable(title), *memory_lines(memory, facts["batch"])])
    if peaks:
        roofs = [scaled(peaks.flops_per_second, "FLOP/s"), scaled(peaks.bytes_per_second, "B/s")]
        roofs += [f"{scaled(rate, 'FLOP/s')} in {name}" for name, rate in faster.items()]
        roofs += [f"none in {name}, whose floors come from bytes alone" for name in roofless]
        blocks.append([f"Roofs of {peaks.name or 'the device'}: {', '.join(roofs)}"])
    elif chosen.model:
        blocks.append(["Give --device for floors, the best possible tok/s, and whether it fits."])
    sys.stdout.write("\n".join(map(as_text, blocks)))
    return 0


def main() -> int:
    """`opscope-shapes`."""
    from otel_opscope.cli.main import main

    return main(["shapes", *sys.argv[1:]])


def _example(chosen: argparse.Namespace) -> _Subject:
    for option in ("batch", "context", "dtype"):
        if getattr(chosen, option) is not None:
            raise ValueError(f"--{option} needs --model: the example graphs are fixed")
    words = [word.lower() for word in chosen.graph]
    kinds = [word for word in words if word in LAYERS]
    counts = [word for word in words if word.isdecimal() and len(word) < 9]
    if len(kinds) > 1 or len(counts) > 1 or len(kinds + counts) < len(words):
        given = " ".join(chosen.graph)
        raise ValueError(
            f"expected a number of layers and one of {', '.join(LAYERS)}, not {given!r}"
        )
    kind, layers = (
        kinds[0] if kinds else "transformer",
        int(counts[0] if counts else _DEFAULT_LAYERS),
    )
    if not 1 <= layers <= _MAX_LAYERS:
        raise ValueError(f"LAYERS must be from 1 to {_MAX_LAYERS}, not {layers}")
    workload = Workload(f"{kind}, {plural(layers, 'layer')}", example_ops(kind, layers))
    return {kind: workload}, {"graph": kind, "layers": layers}, None


def _model(chosen: argparse.Namespace) -> _Subject:
    if chosen.graph:
        raise ValueError(f"give either --model or an example graph, not {chosen.graph[0]!r} too")
    model: Any
    if is_gguf(chosen.model):
        if chosen.dtype:
            raise ValueError("--dtype is not for a GGUF file, which says how each weight is stored")
        model = GgufModel(chosen.model, on_cpu=(chosen.device or "").lower() == "cpu")
    else:
        dtype = dtype_named(chosen.dtype or "auto")
        require("torch", "transformers")
        from otel_opscope.cli.shapes.model import ShapesModel

        model = ShapesModel(chosen.model, dtype)
    batch, context = chosen.batch or 1, chosen.context or min(_DEFAULT_CONTEXT, model.max_context)
    facts = {"model": chosen.model, "batch": batch, "context": context, "dtype": model.dtype}
    passes, footprint = model.work_out(batch, context)
    return passes, facts, footprint


def _device_named(text: str) -> str:
    """The data sheet's name for a --device: its whole name, or words that only it has."""
    if text.lower() == "cpu":
        return "cpu"

    def words(name: str) -> set[str]:
        return set(name.lower().replace("-", " ").split()) - {"nvidia", "amd", "tesla"}

    sheets = {name: sheet for sheet in DATA_SHEETS for name in sheet.names}
    fitting = [name for name in sheets if words(text) == words(name)]
    fitting = fitting or [name for name in sheets if words(text) <= words(name)]
    if len({id(sheets[name]) for name in fitting}) == 1:
        return fitting[0]
    problem = "fits several" if fitting else "is not in the table (set OPSCOPE_PEAK_* instead)"
    raise ValueError(f"--device {text!r} {problem}: {', '.join(fitting or sheets)}")


def _memory_of(device: str) -> int | None:
    if device == "cpu":
        return int(free) if isfinite(free := free_bytes()) else None
    return memory_bytes(device)


def _faster_peaks(
    finder: PeakFinder, peaks: Peaks | None, device: str, dtypes: set[str]
) -> dict[str, float]:
    """FLOP/s in those narrow dtypes that the device has units for. It widens the others."""
    usual = peaks.flops_per_second if peaks else None
    found = {dtype: finder.find(device, dtype, "device") for dtype in sorted(dtypes)}
    rates = {dtype: each.flops_per_second for dtype, each in found.items() if each}
    return {dtype: rate for dtype, rate in rates.items() if usual and rate and rate > usual}


def _peaks(finder: PeakFinder, device: str, dtype: str) -> Peaks | None:
    peaks = finder.find(device, dtype, "device")
    if peaks and peaks.flops_per_second and peaks.bytes_per_second:
        return peaks
    if device == "cpu":
        raise ValueError("this CPU has no roofs yet: run `opscope peaks`")
    if device:
        raise ValueError(f"{device} has no known peak for {dtype}: choose another --dtype")
    if peaks:
        raise ValueError("set both OPSCOPE_PEAK_FLOPS_PER_SECOND and OPSCOPE_PEAK_BYTES_PER_SECOND")
    return None
