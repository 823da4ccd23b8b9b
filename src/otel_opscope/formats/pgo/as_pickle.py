"""Reads and writes a PGO profile as a pickle, without the package whose classes it names.

A pickle may name only the six classes of a profile, and is loaded into inert stand-ins. One that
names anything else is refused, so nothing is ever imported or run.
"""

import io
import pickle
import pickletools
import re
from dataclasses import asdict
from typing import Any, BinaryIO

from otel_opscope.data.pgo import SECTIONS, PgoProfile
from otel_opscope.data.profile import Aggregates
from otel_opscope.formats.options import ReadOptions
from otel_opscope.formats.pgo.bricks import as_aggregates
from otel_opscope.formats.pgo.document import NEVER_ENTERED, by_name, from_document
from otel_opscope.formats.text.files import read_limited

MAX_TUPLES = 10_000
_MODULE, _ROOT_CLASS = "machine_dialect.mir.profiling.profile_data", "ProfileData"
_CLASSES = {
    "functions": "FunctionProfile",
    "branches": "BranchProfile",
    "loops": "LoopProfile",
    "blocks": "BasicBlockProfile",
    "indirect_calls": "IndirectCallProfile",
}
# Protocols 0 and 1 have no header, and begin with the first global.
_OPENING = re.compile(rb"\x80[\x02-\x09]|c[\w.]+\n[\w.]+\n[(pq]")


def recognises(head: bytes) -> bool:
    return bool(_OPENING.match(head))


class _Instance:
    state: object = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module != _MODULE or name not in (_ROOT_CLASS, *_CLASSES.values()):
            raise pickle.UnpicklingError(
                f"it names {module:.80}.{name:.80}, no class of a PGO profile"
            )
        return type(name, (_Instance,), {})  # a new one, as a pickle can change a class it is given


def read(stream: BinaryIO, options: ReadOptions) -> Aggregates:
    content = read_limited(stream)
    _check_opcodes(content)
    try:
        root = _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # the pickle module documents no narrower list
        raise ValueError(f"the pickle is refused: {error}") from None
    document = _state(root, _ROOT_CLASS, "the pickle")
    for section, name in _CLASSES.items():
        entries = by_name(document.get(section), section).items()
        document[section] = {key: _state(each, name, f"{section}.{key}") for key, each in entries}
    return as_aggregates(from_document(document))


def _check_opcodes(content: bytes) -> None:
    """Finds the place of any damage, and what could hurt the unpickler without naming a global."""
    tuples = end = 0
    try:
        for opcode, argument, position in pickletools.genops(content):
            end = (position or 0) + 1
            tuples += opcode.name.startswith("TUPLE")
            if tuples > MAX_TUPLES:  # hashing nested ones can overflow the C stack
                raise ValueError(f"it holds more than {MAX_TUPLES:,} tuples")
            if opcode.name.startswith("EXT"):
                raise ValueError("it names a global by its code")
            if opcode.name.endswith("PUT") and int(argument or 0) > end:
                raise ValueError("a memo index is out of range")
    except ValueError as error:
        raise ValueError(f"the pickle is cut short or damaged after byte {end} ({error})") from None
    if content[end:].strip():
        raise ValueError(f"the pickle ends at byte {end}, and more data follows")


def _state(instance: object, name: str, where: str) -> dict[str, Any]:
    if not (isinstance(instance, _Instance) and type(instance).__name__ == name):
        raise ValueError(f"{where} must be a {name}, not a {type(instance).__name__}")
    if not isinstance(instance.state, dict):
        raise ValueError(f"{where} has no fields")
    return dict(instance.state)


def pgo_pickle(profile: PgoProfile) -> bytes:
    """Writes the pickle opcode by opcode, since `pickle` needs classes that it can import."""
    document = asdict(profile)
    for loop in document["loops"].values():
        if loop["min_iterations"] is None:
            loop["min_iterations"] = NEVER_ENTERED
    state = {key: _plain(value) for key, value in document.items() if key not in SECTIONS}
    for section, name in _CLASSES.items():
        entries = document[section].items()
        state[section] = _dict({key: _instance(name, _plain(entry)) for key, entry in entries})
    return pickle.PROTO + b"\x05" + _instance(_ROOT_CLASS, _dict(state)) + pickle.STOP


def _plain(value: object) -> bytes:
    """The opcodes that push a value, with no header, frame, memo or end."""
    output = io.BytesIO()
    pickler = pickle.Pickler(output, protocol=3)
    pickler.fast = True
    pickler.dump(value)
    return output.getvalue()[2:-1]


def _dict(pickled: dict[str, bytes]) -> bytes:
    items = b"".join(_plain(key) + value for key, value in pickled.items())
    return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS


def _instance(name: str, state: bytes) -> bytes:
    new = _plain(_MODULE) + _plain(name) + pickle.STACK_GLOBAL + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    return new + state + pickle.BUILD
