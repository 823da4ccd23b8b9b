"""Runs one target under atheris: `python -m fuzz.engine TARGET CORPUS_OR_FILE [-option=...]`."""

import importlib
import random
import re
import sys

import atheris

with atheris.instrument_imports(include=["otel_opscope"]):
    from fuzz.targets import TARGETS
    from otel_opscope.formats.readers import READERS

    for module in (*READERS.values(), "otel_opscope.formats.torch_trace.reading"):
        importlib.import_module(module)

_VALUE = re.compile(rb'"[^"\n]*"(?!\s*:)|(?<![\w"])-?\d[\d.e+-]*|null|true|false|\[[^][]*\]')
_MEMBER = re.compile(rb'"[^"\n]*"\s*:\s*[^][{},]+,|[^\n]*\n')
_HARD_VALUES = (
    *b"0 1 -1 -0.0 0.5 1e-320 1e-9 1e18 1e308 1e999 NaN null true [] [[]] [0] [null] {}".split(),
    *(b'""', b'"0"', b'"\\ud800"', b'"\\u0000\\n"', b'"other"', b'"device"', b'"micro"'),
    *(b"%d" % n for n in (2**31, 2**63 - 1, 2**63, 2**64 - 1, 2**64, 2**128, 10**400)),
    b"9" * 5000,
)


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    """Most changes of single bytes only break the syntax, so most of ours keep it."""
    draw = random.Random(seed)
    pattern = draw.choice((_VALUE, _VALUE, _MEMBER, None))
    if not (found := pattern and list(pattern.finditer(data))):
        return atheris.Mutate(data, max_size)
    old, other = draw.choice(found), draw.choice(found)[0]
    if pattern is _VALUE:
        new = draw.choice((other, *draw.sample(_HARD_VALUES, 3)))
    else:
        new = draw.choice((b"", old[0] + other))
    return (data[: old.start()] + new + data[old.end() :])[:max_size]


atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]].check, custom_mutator=mutate)
atheris.Fuzz()
