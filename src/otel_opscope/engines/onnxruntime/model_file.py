"""Reads from an ONNX file what a profile leaves out: each node's module and its weights' shapes.

It walks the protobuf itself and seeks past the weights, which a parser would copy into memory.
"""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from otel_opscope.ops.onnx import operand
from otel_opscope.ops.operand import Operand

# Field numbers, from onnx.proto.
_GRAPH = 7
_NODE, _INITIALIZER = 1, 5
_INPUT, _OUTPUT, _NAME, _OP, _ATTRIBUTE, _METADATA = 1, 2, 3, 4, 5, 9
_KEY, _VALUE, _TEXT, _TENSOR, _SUBGRAPH = 1, 2, 4, 5, 6
_LISTS = (7, 8, 9)  # an attribute's, with a field for each value: a forest has millions
_DIMS, _ELEMENT, _TENSOR_NAME = 1, 2, 8
_ELEMENTS = {1: "float", 2: "uint8", 3: "int8", 10: "float16", 11: "double", 16: "bfloat16"}
_ELEMENTS |= {21: "uint4", 22: "int4"}
_LONGEST_TEXT = 4096
_PASSES_WEIGHTS_ON = ("DequantizeLinear", "Cast", "Identity")
# ONNX Runtime folds these into a convolution, and may name the result after their output.
_AFTER_CONV = re.compile("BatchNormalization|Add|Mul|Clip|Tanh|.*(Relu|Sigmoid|Swish)")
_ADDED_TO_NAMES = re.compile(r"^fused |(/\w+Fusion/?|/duplicated|_token_\d+|(_bn)?_nchwc)+$")


class Stated(NamedTuple):
    """A node as the file states it."""

    module: str
    op: str = ""
    weights: tuple[Operand, ...] = ()
    equation: str = ""
    place: int = -1


class ModelFile:
    """The nodes that an ONNX file states.

    It is empty for a file that cannot be read, or is in ONNX Runtime's own format. We then cannot
    see a loop, nor one in a local function, and only the limit on a profile's size stops it.
    """

    def __init__(self, source: str | bytes | None) -> None:
        self.nodes: list[Stated] = []
        self.has_loop = False
        self._named: dict[str, Stated] = {}
        if not (isinstance(source, bytes) or (source and os.path.isfile(source))):
            return
        with (
            suppress(OSError, ValueError, RecursionError),
            io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file,
        ):
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            for number, end in _fields(file, size):
                if number == _GRAPH:
                    self._read_graph(file, end, {})

    def find(self, name: str) -> Stated:
        """Finds a node by its name in a profile, where it may have been fused from several."""
        if found := self._named.get(name):
            return found
        name = _ADDED_TO_NAMES.sub("", name)
        return self._named.get(name) or Stated(_module_in(name))

    def _read_graph(self, file: BinaryIO, end: int, outer: dict[str, Operand]) -> None:
        start, weights = file.tell(), dict(outer)
        for number, field_end in _fields(file, end):
            if number == _INITIALIZER:
                weights.update(_weight(file, field_end))
        file.seek(start)
        index = 0
        for number, field_end in _fields(file, end):
            if number == _NODE:
                index += self._read_node(file, field_end, index, weights)

    def _read_node(self, file: BinaryIO, end: int, index: int, weights: dict[str, Operand]) -> bool:
        """Notes a node. Gives False for a constant, to which ONNX Runtime gives no index."""
        texts: dict[int, list[str]] = {_INPUT: [], _OUTPUT: [], _NAME: [], _OP: []}
        notes: dict[str, str] = {}
        constants: list[Operand] = []
        has_subgraph = False
        for number, field_end in _fields(file, end):
            if number in texts:
                texts[number].append(_text(file, field_end))
            elif number in (_ATTRIBUTE, _METADATA):
                key = ""
                for part, part_end in _fields(file, field_end):
                    if part == _KEY:
                        key = _text(file, part_end)
                    elif part == (_TEXT if number == _ATTRIBUTE else _VALUE):
                        notes[key] = _text(file, part_end)
                    elif part == _TENSOR:
                        constants += _weight(file, part_end).values()
                    elif part == _SUBGRAPH:
                        has_subgraph = True
                        self._read_graph(file, part_end, weights)
                    elif part in _LISTS:
                        break
        op, name = "".join(texts[_OP]), "".join(texts[_NAME])
        source, output = (*texts[_INPUT], "")[0], (*texts[_OUTPUT], "")[0]
        if op == "Constant":
            weights.update(zip((output,), constants, strict=False))
            return False
        if op in _PASSES_WEIGHTS_ON and source in weights:
            weights[output] = weights[source]
        self.has_loop |= has_subgraph and op != "If"
        # torch's newer exporter lists the modules that the op is in, and then the op.
        scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
        module = scopes[-2] if len(scopes) > 1 and not scopes[0] else _module_in(name)
        own = tuple(weights[each] for each in texts[_INPUT] if each in weights)
        node = Stated(module, op, own, notes.get("equation", ""), len(self.nodes))
        self.nodes.append(node)
        self._named[name or f"{op}_{index}"] = node
        head = self._named.get(source, node) if _AFTER_CONV.fullmatch(op) else node
        self._named.setdefault(output, head if head.op == "Conv" else node)
        return True


def _module_in(name: str) -> str:
    """`/encoder/layers/layers.0/fc/MatMul` is in `encoder.layers.0.fc`."""
    parts = name.split("/")[:-1]
    after = (*parts[1:], "")
    kept = (a for a, b in zip(parts, after, strict=False) if a and not b.startswith(f"{a}."))
    return ".".join(kept)


def _weight(file: BinaryIO, end: int) -> dict[str, Operand]:
    """Reads a tensor's name and shape. Gives nothing for a tensor of indices."""
    name, element, shape = "", None, []
    for number, field_end in _fields(file, end):
        if number == _TENSOR_NAME:
            name = _text(file, field_end)
        elif number == _ELEMENT and (element := _ELEMENTS.get(_varint(file))) is None:
            break  # a tensor of strings has a field for each
        while number == _DIMS and file.tell() < field_end:
            shape.append(_varint(file))
    return {name: operand(element, tuple(shape))} if element else {}


def _fields(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Each field's number and where it ends, with the file at the start of its value."""
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        size = _varint(file) if wire_type == 2 else {1: 8, 5: 4}.get(wire_type, 0)
        start = file.tell()
        if wire_type == 0:
            _varint(file)
            size = file.tell() - start
            file.seek(start)
        if wire_type not in (0, 1, 2, 5) or not number or start + size > end:
            raise ValueError("not a protobuf")
        yield number, start + size
        file.seek(start + size)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)  # a ValueError at the file's end
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf")


def _text(file: BinaryIO, end: int) -> str:
    return file.read(min(end - file.tell(), _LONGEST_TEXT)).decode(errors="replace")
