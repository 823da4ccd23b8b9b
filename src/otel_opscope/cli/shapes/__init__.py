"""Works out the most tok/s that a model could reach on a device, and whether it
fits there, from its config alone. No weights are loaded and nothing is timed.

You get a prefill of --context tokens and the decode step at that context, or
one forward pass for an encoder, each with its FLOPs, bytes and bricks. Weights
count as stored, quantised ones with their scales. It fits if the weights and
the cache do: activations and the engine's own needs come on top. A brick whose
cost is not known in full is marked (partial), and its pass has no best tok/s.
The figures are arithmetic on peaks, and leave out speculative decoding.

Of a GGUF file only the header is read, so the start of a download will do. Any
other model needs torch and transformers, and a type that transformers knows;
no code from its repository is run. A model that takes no tokens, or whose code
depends on its tensors' values, is refused.

For a device that is not in the table, set OPSCOPE_PEAK_FLOPS_PER_SECOND and
OPSCOPE_PEAK_BYTES_PER_SECOND. Without --model, it shows an example graph in
float32 with a 16 x 64 input. It is also installed as `opscope-shapes`.

keys of --format json, where null is unknown:
  prefill, decode or forward: a pass. The last is repeated at the top level.
    It has total_flops, total_bytes, floor_ns, best_tokens_per_second, bricks,
    gemms, and partial and uncosted for what the sums leave out
  parameters: all of them, also by format in formats
  active_parameters: those that a token uses; table_parameters of them are
    only looked up
  not_run: parameters in the parts that text does not go through
  weight_bytes, cache_bytes, memory_bytes, fits, language_part_only: memory

examples:
  opscope shapes --model HuggingFaceTB/SmolLM2-135M-Instruct --device L4
  opscope shapes --model model.gguf --device cpu --context 4096

exit status: 0, whether or not it fits; 2 if the model or device is not known.
"""

import argparse
import json
import sys
from dataclasses import asdict
from math import inf, isfinite
from typing import Any

from otel_opscope.cli.diagnostics import require
from otel_opscope.cli.options import DTYPES, PEAK_VARIABLES, add_format, between, dtype_named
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
"""What is being worked out: its passes by kind, the facts for its title, and its memory."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    told = f"an example graph: a number of layers, and one of {', '.join(LAYERS)}"
    add("graph", nargs="*", metavar="GRAPH", help=f"{told} (default: 6 transformer)")
    told = "a Hugging Face id, a config.json or its folder, or a GGUF file (any one of its parts)"
    add("--model", metavar="ID", help=told)
    add("--batch", metavar="N", type=between(1, 2**16), help="sequences at a time (default: 1)")
    told = f"tokens in each sequence (default: {_DEFAULT_CONTEXT}, or the model's limit if less)"
    add("--context", metavar="N", type=between(1, 2**24), help=told)
    told = f"of activations, the cache and unquantised weights: {', '.join(DTYPES)}"
    add("--dtype", help=f"{told} (default: auto, which is the config's)")
    told = "cpu, or words from an accelerator's name, such as L4 or 'H100 PCIe'"
    add("--device", help=f"{told} (default: none, so no floors or tok/s)")
    add_format(parser, ("text", "json"))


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
    """The entry point of `opscope-shapes`."""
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
        raise ValueError(f"set both {PEAK_VARIABLES}")
    return None
