"""Decodes a file however it was saved, and writes one whole or not at all."""

import codecs
import contextlib
import errno
import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

MAX_SOURCE_BYTES = 1 << 30
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Which of the first four bytes are not zero, when UTF-16 with no mark begins with ASCII.
_UNMARKED: dict[tuple[bool, ...], str] = {
    (True, False, True, False): "utf-16-le",
    (False, True, False, True): "utf-16-be",
}


def read_limited(file: BinaryIO | io.BufferedIOBase) -> bytes:
    content = io.BytesIO()
    while chunk := file.read(1 << 20):
        if content.tell() + len(chunk) > MAX_SOURCE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_SOURCE_BYTES >> 20} MiB")
        content.write(chunk)
    return content.getvalue()


def encoding_of(head: bytes) -> str:
    marked = next((name for mark, name in _MARKS if head.startswith(mark)), None)
    return marked or _UNMARKED.get(tuple(map(bool, head[:4])), "utf-8-sig")


def decode(content: bytes) -> str:
    """Decodes UTF-8, or else each line by itself, so that a stray one garbles no other."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        return "".join(map(decode_line, content.splitlines(keepends=True)))


def decode_line(line: bytes) -> str:
    """UTF-8, or else Windows-1252."""
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def check_writable(path: str) -> None:
    """Refuses now a path that `write_atomically` would refuse after a long run."""
    if os.path.isdir(path) or not os.path.basename(path):
        raise ValueError(f"{path}: it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise ValueError(f"{path}: it cannot be written")
    if os.path.isfile(path) or not os.path.exists(path):  # its draft is made beside it
        folder = next(each for each in Path(os.path.realpath(path)).parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise ValueError(f"{path}: no file can be made in {folder}")


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Writes the whole file or nothing, and makes missing folders."""
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or device; a folder raises
        Path(path).write_bytes(content)
        return
    if not os.path.basename(path):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".opscope-{os.urandom(6).hex()}.tmp")
    try:
        with contextlib.suppress(FileExistsError):  # a file is in the way; opening says so better
            target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
