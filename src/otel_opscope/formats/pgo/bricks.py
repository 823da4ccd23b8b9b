"""Converts a PGO profile's functions to bricks, for comparing and exporting, and back.

A "cycle" is a microsecond. A function's time includes its callees', so its brick is in a category
of its own, which must not be summed. A brick becomes a function with its self time.
"""

from dataclasses import replace

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.pgo import Function, PgoProfile
from otel_opscope.data.profile import Aggregates
from otel_opscope.data.rows import BrickRow, merge_rows
from otel_opscope.data.vocabulary import INCLUSIVE_CATEGORY, NO_STEP, as_label


def as_aggregates(profile: PgoProfile) -> Aggregates:
    rows = (
        BrickRow(
            model=as_label(profile.module_name, "module_name"),
            step=NO_STEP,
            name=as_label(function.name, "name"),
            category=INCLUSIVE_CATEGORY,
            clock="host",
            samples=function.call_count,
            duration=Distribution(function.call_count, function.total_cycles * 1000),
        )
        for function in profile.functions.values()
        if function.call_count
    )
    return Aggregates(bricks=merge_rows(rows), pgo=profile)


def as_pgo(profile: Aggregates) -> PgoProfile:
    if profile.pgo is not None:
        return profile.pgo
    functions = {
        row.name: Function(row.name, row.count, row.total_ns // 1000).refreshed()
        for row in profile.bricks_by_name()
    }
    models = {row.model for row in profile.bricks}
    converted = PgoProfile(
        functions=functions,
        total_samples=sum(function.call_count for function in functions.values()),
        metadata={"cycles": "self time of bricks, in microseconds"},
    )
    name = models.pop() if len(models) == 1 else ""
    return replace(converted, module_name=name) if name else converted
