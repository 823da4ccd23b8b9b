"""Reads a GGUF file's header: its settings, and each tensor's shape and size. No weight is read."""

import mmap
import os
import re
import stat
import struct
from math import prod
from typing import Any, NamedTuple

_MAGIC = b"GGUF"
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TEXT, _LIST = 8, 9
_MOST_KEPT, _MOST_TENSORS, _MOST_ELEMENTS = 4096, 100_000, 2**48
# By ggml's number for it: a type's name, the weights in a block, and the block's bytes.
# fmt: off
_TYPES = {
    0: ("f32", 1, 4), 1: ("f16", 1, 2), 2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34), 9: ("q8_1", 32, 36),
    10: ("q2_K", 256, 84), 11: ("q3_K", 256, 110), 12: ("q4_K", 256, 144), 13: ("q5_K", 256, 176),
    14: ("q6_K", 256, 210), 15: ("q8_K", 256, 292), 16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74), 18: ("iq3_xxs", 256, 98), 19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18), 21: ("iq3_s", 256, 110), 22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136), 24: ("i8", 1, 1), 25: ("i16", 1, 2), 26: ("i32", 1, 4),
    27: ("i64", 1, 8), 28: ("f64", 1, 8), 29: ("iq1_m", 256, 56), 30: ("bf16", 1, 2),
    34: ("tq1_0", 256, 54), 35: ("tq2_0", 256, 66), 39: ("mxfp4", 32, 17), 40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18), 42: ("q2_0", 64, 18), 43: ("f8_e4m3", 1, 1),
}
# fmt: on


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    """The innermost size comes first."""
    type: str
    bytes: int


class Header(NamedTuple):
    settings: dict[str, Any]
    """A list of texts, or a long one, is None."""
    tensors: dict[str, StoredTensor]


def is_gguf(path: str) -> bool:
    """Whether its name or its first bytes say so. Ollama names its files by their hashes."""
    if path.lower().endswith(".gguf"):
        return True
    if not (os.path.isfile(path := os.path.expanduser(path)) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(4) == _MAGIC


def read_header(path: str) -> Header:
    """Reads the whole model's header, given any one of the files that it is split into."""
    paths = [path]
    if found := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path, re.DOTALL):
        paths = [f"{found[1]}-{at:05}-of-{found[2]}.gguf" for at in range(1, int(found[2]) + 1)]
    whole = Header({}, {})
    for each in paths:
        if not stat.S_ISREG((status := os.stat(each)).st_mode) or not status.st_size:
            raise ValueError("it is empty, or not a plain file")
        with open(each, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            part = parse_header(data)
        whole = Header(part.settings | whole.settings, whole.tensors | part.tensors)
    if (parts := whole.settings.get("split.count") or 1) != len(paths):
        raise ValueError(
            f"it is one of {parts} parts, whose names must end as -00001-of-00002.gguf"
        )
    return whole


def parse_header(data: bytes | mmap.mmap) -> Header:
    if data[:4] != _MAGIC:
        hint = ", but a Git LFS pointer to one" if data[:12] == b"version http" else ""
        raise ValueError(f"it is not a GGUF file{hint}")
    reader = _Reader(data, "<" if data[6:8] == b"\0\0" else ">")
    version, tensor_count, setting_count = reader.numbers("IQQ")
    if version not in (2, 3):
        raise ValueError(f"it is of GGUF version {version}, and we read 2 and 3")
    if max(tensor_count, setting_count) > _MOST_TENSORS:
        raise ValueError(f"it claims over {_MOST_TENSORS:,} tensors or settings")
    settings = {reader.text(): reader.value(*reader.numbers("I")) for _ in range(setting_count)}
    return Header(settings, {reader.text(): reader.tensor() for _ in range(tensor_count)})


class _Reader:
    def __init__(self, data: bytes | mmap.mmap, order: str) -> None:
        self._data, self._order, self._at = data, order, len(_MAGIC)

    def numbers(self, codes: str) -> tuple[Any, ...]:
        layout = self._order + codes
        return struct.unpack_from(layout, self._data, self._skip(struct.calcsize(layout)))

    def text(self) -> str:
        start = self._skip(*self.numbers("Q"))
        return self._data[start : min(self._at, start + _MOST_KEPT)].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _LIST:
            return self.text() if kind == _TEXT else self.numbers(self._code(kind))[0]
        kind, count = self.numbers("IQ")
        if kind == _TEXT:
            if count > 1 << 22:
                raise ValueError(f"its header is damaged: a list claims {count:,} texts")
            for _ in range(count):
                self._skip(*self.numbers("Q"))
        elif count <= _MOST_KEPT:
            return self.numbers(f"{count}{self._code(kind)}")
        else:
            self._skip(count * struct.calcsize(self._order + self._code(kind)))
        return None

    def tensor(self) -> StoredTensor:
        if not 1 <= (rank := self.numbers("I")[0]) <= 4:
            raise ValueError(f"its header is damaged: a tensor has {rank} dimensions")
        *shape, kind, _ = self.numbers(f"{rank}QIQ")
        if kind not in _TYPES:
            raise ValueError(f"a tensor is stored as ggml's type {kind}, which we do not know")
        name, block, block_bytes = _TYPES[kind]
        if shape[0] % block or not 0 < prod(shape) < _MOST_ELEMENTS:
            raise ValueError(f"its header is damaged: a {name} tensor has the shape {shape}")
        return StoredTensor(tuple(shape), name, prod(shape) // block * block_bytes)

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise ValueError(f"its header is damaged: type {kind} comes before byte {self._at}")
        return _SCALARS[kind]

    def _skip(self, size: int) -> int:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise ValueError(f"it ends inside its header, at byte {len(self._data):,}")
        return start
