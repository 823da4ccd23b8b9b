"""Reads what a model's detailed steps held."""

from collections import Counter

from tiny_models import PRODUCTS

import otel_opscope as opscope
from otel_opscope.testing import capture


def products(profile):
    found = Counter()
    for row in profile.bricks:
        found[row.name] += (row.flops or 0) * (row.name in PRODUCTS)
    return +found


def profile_of(model, call):
    with capture() as seen:
        opscope.instrument(model)
        call()
    opscope.uninstrument(model)
    assert seen.profile.dropped == ()
    return seen.profile


def regions():
    return {(each.name, each.module): each for each in opscope.take_step().regions}
