"""The sentences under a verdict: what its figures rest on, and why any is missing."""

from collections.abc import Iterator

from otel_opscope.data.profile import MEASURABLE_DTYPES, Aggregates
from otel_opscope.data.rows import ENCODER, EVEN_ROUTING, SCHEDULING
from otel_opscope.data.vocabulary import COMPILING_BRICK
from otel_opscope.report.layout import listed, percent, plural, printable, significant
from otel_opscope.report.losses import OUTSIDE, Section
from otel_opscope.report.sample import Sample
from otel_opscope.report.steps import gpu_remarks

_NOTABLE = 0.1
_OF_COMPILERS = {
    COMPILING_BRICK: "is in the rate. Call the model before you measure, or see what made it "
    "compile again with TORCH_LOGS=recompiles",
    "GraphBreaks": "is the Python between compiled graphs. TORCH_LOGS=graph_breaks shows where",
    "GuardsAndWrappers": "is the Python that checks a graph's inputs and calls its kernels",
}


def remarks(profile: Aggregates, section: Section) -> list[str]:
    found = [*_on_peaks(section), *on_floors(profile, section), *on_bricks(section)]
    found += [*_on_encoder(profile, section), *_on_server(profile, section)]
    return list(map(printable, found + gpu_remarks(section)))


def _on_peaks(section: Section) -> Iterator[str]:
    if allowed := section.allowed:
        sides = {"FLOP/s": allowed.of_peak_flops, "bandwidth": allowed.of_peak_bytes}
        if shares := [f"{significant(100 * x)}% of peak {side}" for side, x in sides.items() if x]:
            yield f"It reaches {' and '.join(shares)}."


def _on_encoder(profile: Aggregates, section: Section) -> Iterator[str]:
    for row in profile.phases:
        if row.labels == (section.model, section.kind, ENCODER) and section.steps:
            yield f"The encoder takes {percent(row.total_ns, section.time_ns)} of these steps."


def _on_server(profile: Aggregates, section: Section) -> Iterator[str]:
    for row in profile.phases:
        if row.labels == (section.model, section.kind, SCHEDULING) and row.count:
            ms, share = row.total_ns / row.count / 1e6, percent(row.total_ns, section.time_ns)
            yield f"The scheduler takes {significant(ms)} ms for each step, or {share} of its time."
    has_experts = any(loss.name == "MoeExperts" and loss.bytes for loss in section.main_bricks)
    if has_experts and (section.model, EVEN_ROUTING) in profile.close_up.waste:
        yield (
            "The bytes and floor of MoeExperts are an estimate where a step has several tokens: "
            "they assume that tokens choose evenly among the experts."
        )


def on_floors(profile: Aggregates, section: Section) -> Iterator[str]:
    """Says why a floor is missing, partial or beaten."""
    allowed, left_out = section.allowed, section.left_out
    if allowed is None:
        yield from _why_no_floor(section)
    if left_out and (allowed or not section.no_formula):
        yield (
            f"The sums of FLOPs, bytes and floors are partial: some or all calls of "
            f"{', '.join(left_out)} have no known FLOPs and bytes."
        )
    if allowed is None:
        return
    steps = section.steps
    if steps and steps.floor_ns and steps.flops and not allowed.of_peak_flops:
        lacking = {x.dtype for x in profile.peaks if x.device == "cpu" and not x.flops_per_second}
        dtypes = " and ".join(dtype for dtype in MEASURABLE_DTYPES if dtype in lacking)
        measure = dtypes and f" With torch, `opscope peaks` measures it for {dtypes}."
        yield (
            "Its dtype has no known peak FLOP/s, so the floor comes from bytes alone and may be "
            f"far too low. If you know that peak, set OPSCOPE_PEAK_FLOPS_PER_SECOND.{measure}"
        )
    if steps and allowed.ns > section.time_ns and (steps.gpu_ns or 0) > steps.gpu_wall_ns:
        yield (
            "Its steps end before the GPU has done their work, so they seem faster than they are. "
            "Wait for the GPU inside the step."
        )
    elif (allowed.of_peak_flops or 0) > 1:
        yield "It beats the roof, so the peak FLOP/s is too low for this device."
    elif allowed.ns > section.time_ns:
        yield "It beats the roof: weights that fit in the cache are read faster than memory allows."


def _why_no_floor(section: Section) -> Iterator[str]:
    start = "What the hardware allows is not known"
    if section.no_formula:
        yield f"{start}: there is no formula for {', '.join(section.no_formula)}."
    elif any(loss.floor_ns for loss in section.main_bricks) and not section.detailed_alone:
        names = ["time outside bricks" if x.name == OUTSIDE else x.name for x in section.unknowns]
        yield f"{start}: most of the time has no floor ({listed(names)})."


def on_bricks(section: Section) -> Iterator[str]:
    """Says why there are no bricks, or how many steps they rest on."""
    if (steps := section.steps) is None:
        return
    alone = section.detailed_alone
    if not (section.bricks or (alone and alone.bricks)):
        yield f"There are no bricks: {why_no_bricks(section)}"
    for loss in section.timed.main_bricks:
        if loss.name in _OF_COMPILERS and loss.time_ns > _NOTABLE * section.timed.time_ns:
            yield f"{loss.name} {_OF_COMPILERS[loss.name]}."
    if alone and Sample(steps).is_first_only:
        yield (
            "Only the first step was detailed. It may be a cold one, "
            "so the bricks below are its own, and are not scaled up to all steps."
        )
    elif alone:
        detailed, usual = (
            significant(each.tokens / each.steps.count) for each in (alone, section) if each.steps
        )
        yield (
            f"The detailed steps have {detailed} tokens a step and all steps {usual}, "
            "so the bricks below are their own, and are not scaled up to all steps."
        )
        if Sample(steps).is_lopsided:
            yield (
                "One of them has most of the weight, and may have been held up by chance, "
                "so no brick is named yet."
            )
    elif section.bricks and section.is_estimate:
        is_known = any(loss.share_error is not None for loss in section.main_bricks)
        error = "± is a 95% interval" if is_known else "that is too few to give their error"
        yield f"Shares rest on {plural(steps.detailed, 'detailed step')}; {error}."


def why_no_bricks(section: Section) -> str:
    steps = section.steps
    if steps and steps.unbudgeted and not steps.detailed:
        return "the budget is 0, so no step is detailed. Set OPSCOPE_BUDGET above 0."
    if section.no_bricks:
        return f"{'; '.join(section.no_bricks)}."
    if section.timed.thunks:
        return (
            "only the host's time to issue each op is known. For a torch model on a GPU, "
            "set OPSCOPE_DEVICE_TIMING=full."
        )
    if steps and steps.compiled:
        return (
            "the model is compiled, and no step has shown its kernels. Run it once with "
            "TORCHDYNAMO_DISABLE=1, or give `opscope report` a torch.profiler trace."
        )
    if steps and not steps.detailed:
        return (
            "none of these steps was detailed. Wait for more steps, or set OPSCOPE_TRACE_EVERY=1. "
            'In a file of steps, give some of them "bricks".'
        )
    return (
        "no op was timed inside these steps. Use `opscope.instrument(model)`, "
        "or put `opscope.brick(name)` round your own ops."
    )
