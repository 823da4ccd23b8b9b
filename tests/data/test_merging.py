"""Merging, on profiles made from the records' type hints, so that a new field is tested too."""

from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import permutations
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from otel_opscope.data.distribution import Distribution
from otel_opscope.data.pgo import PgoProfile
from otel_opscope.data.profile import TABLES, Aggregates

COUNTS = st.sampled_from([0, 1, 7, 101, 2**64 + 1])
SIMPLE = {
    NoneType: st.none(),
    bool: st.booleans(),
    int: COUNTS,
    float: st.sampled_from([0.1, 3.0, 1e17]),  # their sum depends on its order
    str: st.sampled_from(["a", "a", "a", "b"]),  # so that rows often meet
    Any: COUNTS,
}
quickly = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@st.composite
def distributions(draw):
    """With buckets, or with only a count and a sum as some files give, or empty."""
    count, bucket, ns = draw(COUNTS), draw(st.integers(-2, 0)), draw(COUNTS)
    if count and draw(st.booleans()):
        return Distribution(count, count * ns, ns, ns, ((bucket, count),))
    return Distribution(count, count * ns)


@cache
def values_of(hint):
    origin, parts = get_origin(hint), get_args(hint)
    if hint in SIMPLE:
        return SIMPLE[hint]
    if hint is Distribution:
        return distributions()
    if origin in (Union, UnionType):
        return st.one_of(*map(values_of, parts))
    if origin is dict:
        entries = st.dictionaries(*map(values_of, parts), max_size=2)
        return entries.map(lambda found: dict(sorted(found.items())))
    if origin is tuple and parts[-1] is ...:
        return st.lists(values_of(parts[0]), max_size=2).map(tuple)
    if origin is tuple:
        return st.tuples(*map(values_of, parts))
    hints = get_type_hints(hint)
    names = [each.name for each in fields(hint)] if is_dataclass(hint) else hint._fields
    return st.builds(hint, **{name: values_of(hints[name]) for name in names})


TIMINGS = values_of(Aggregates).map(lambda profile: replace(profile, pgo=None))
PGO = st.builds(Aggregates, pgo=values_of(PgoProfile))
THREE = st.tuples(TIMINGS, TIMINGS, TIMINGS) | st.tuples(PGO, PGO, PGO)


def merged(*profiles):
    return Aggregates.merge(profiles)


def every_field(profile):
    """Equality leaves some out."""
    return vars(profile)


@quickly
@given(THREE)
def test_the_order_does_not_matter(profiles):
    expected = every_field(merged(*profiles))
    for order in permutations(profiles):
        assert every_field(merged(*order)) == expected


@quickly
@given(THREE)
def test_the_grouping_does_not_matter(profiles):
    a, b, c = profiles
    expected = every_field(merged(a, b, c))
    assert every_field(merged(merged(a, b), c)) == expected
    assert every_field(merged(a, merged(b, c))) == expected


@quickly
@given(TIMINGS | PGO)
def test_an_empty_profile_adds_nothing(profile):
    assert every_field(merged(profile, Aggregates())) == every_field(merged(profile))


@quickly
@given(TIMINGS, TIMINGS)
def test_every_sum_is_kept_and_is_unknown_only_if_it_was_in_each_part(first, second):
    def totals(*profiles):
        found = {}
        for table in TABLES:
            for row in (row for profile in profiles for row in getattr(profile, table)):
                for name, value in vars(row).items():
                    if isinstance(value, Distribution):
                        value = value.total_ns
                    if type(value) is int:
                        key = table, row.labels, name
                        found[key] = found.get(key, 0) + value
        return found

    assert totals(merged(first, second)) == totals(first, second)
