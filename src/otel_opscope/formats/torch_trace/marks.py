"""Reads the annotations that mark a step in a trace.

    vLLM's execute_context_..._generation_...   prefill, decode or mixed, with sequences and tokens
    SGLang's step[DECODE bs=...] and the like   the same
    ProfilerStep#N, where there is neither      forward

`profiler.step()` leaves its mark only if the profiler has a `schedule`.
"""

import re
from typing import NamedTuple

_COUNT = r"\d{1,15}"
_GROUP = rf"({_COUNT})\((?:sq)?({_COUNT})(?:sk({_COUNT}))?\w*\)"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_GROUP}_generation_{_GROUP}")
_SGLANG = re.compile(rf"step\[(\w+) bs=({_COUNT})(?: toks=({_COUNT}))?")
_SGLANG_KINDS = {"DECODE": "decode", "EXTEND": "prefill", "MIXED": "mixed"}
_VLLM_KINDS = {(True, False): "prefill", (False, True): "decode", (True, True): "mixed"}
_OTHER_KIND = "forward"

is_mark = re.compile(rf"ProfilerStep#\d|{_VLLM.pattern}|{_SGLANG.pattern}").match


class Mark(NamedTuple):
    start: float
    end: float
    kind: str
    sequences: int | None = None
    context_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


def mark_of(name: str, start: float, dur: float) -> Mark:
    end = start + dur
    if found := _VLLM.match(name):
        prompts, read, prompt_context, decoding, scheduled, context = (
            int(number or 0) for number in found.groups()
        )
        return Mark(
            start,
            end,
            _VLLM_KINDS.get((prompts > 0, decoding > 0), _OTHER_KIND),
            prompts + decoding,
            prompt_context + context if found[3] else None,
            read,
            # More than one a sequence are drafts, and the trace does not say which were accepted.
            decoding if scheduled == decoding else None,
        )
    if found := _SGLANG.match(name):
        kind, sequences = _SGLANG_KINDS.get(found[1], _OTHER_KIND), int(found[2])
        prompt = int(found[3]) if kind == "prefill" and found[3] else None
        return Mark(
            start, end, kind, sequences, None, prompt, sequences if kind == "decode" else None
        )
    return Mark(start, end, _OTHER_KIND)


def step_marks(marks: list[Mark]) -> list[Mark]:
    """Chooses the marks that are steps: in order, none inside another, and a server's if any."""
    chosen: list[Mark] = []
    servers = [mark for mark in marks if mark.sequences is not None]
    for mark in sorted(servers or marks, key=lambda mark: (mark.start, -mark.end)):
        if not chosen or (mark.start + mark.end) / 2 > chosen[-1].end:
            chosen.append(mark)
    return chosen
