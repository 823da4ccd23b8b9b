import errno
import gzip
import io
import os
import sys
from types import SimpleNamespace

import pytest

from otel_opscope.formats.text import files
from otel_opscope.formats.text.files import read_limited, write_atomically
from otel_opscope.formats.text.streams import open_stream


def read_source(path):
    with open_stream(path) as stream:
        return read_limited(stream)


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out" / "p.json"
    path.parent.mkdir()
    path.write_bytes(b"old")
    return path


def test_a_dash_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(gzip.compress(b"piped"))))
    assert read_source("-") == b"piped"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_over_the_limit_is_refused_even_if_zipped_small(old, monkeypatch, pack):
    monkeypatch.setattr(files, "MAX_SOURCE_BYTES", 1 << 20)
    old.write_bytes(pack(bytes(1 + (1 << 20))))
    with pytest.raises(ValueError, match="limit of 1 MiB"):
        read_source(old)


def test_a_failed_write_leaves_the_old_file_and_no_other(old, monkeypatch):
    def disk_full(_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"No space left.*p\.json"):
        write_atomically(old, b"new")
    assert (old.read_bytes(), list(old.parent.iterdir())) == (b"old", [old])


def test_replacing_a_file_keeps_its_links_and_permissions(old):
    old.chmod(0o600)
    link = old.with_name("latest.json")
    link.symlink_to(old)
    write_atomically(link, b"new")
    assert (link.is_symlink(), old.read_bytes(), old.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )


def test_a_pipe_is_written_to_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(tmp_path / "pipe", b"new")
        assert reader.read() == b"new"


@pytest.mark.parametrize(
    ("name", "error"),
    [("out", IsADirectoryError), ("new/", IsADirectoryError), ("out/p.json/x", NotADirectoryError)],
)
def test_a_path_that_cannot_be_a_file_is_named_in_the_error(old, tmp_path, name, error):
    with pytest.raises(error) as raised:
        write_atomically(f"{tmp_path}/{name}", b"new")
    assert raised.value.filename == f"{tmp_path}/{name}"
    assert old.read_bytes() == b"old"


def test_a_writable_file_is_refused_early_if_its_folder_is_not(tmp_path, monkeypatch):
    (path := tmp_path / "run.json").touch()
    files.check_writable(str(path))
    files.check_writable(os.devnull)
    monkeypatch.setattr(os, "access", lambda place, mode: not os.path.isdir(place))  # as non-root
    files.check_writable(os.devnull)
    with pytest.raises(ValueError, match="no file can be made in"):
        files.check_writable(str(path))
