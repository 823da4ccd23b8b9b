"""What has been released keeps working. Never edit `surface.txt` or `profile-v1.json` to pass."""

import json
from pathlib import Path

from commands import run
from compatibility import surface
from launching import get
from otlp_receiver import free_port

import otel_opscope as opscope

SAVED = Path(__file__).with_name("profile-v1.json")


def released():
    return set(surface.RELEASED.read_text().splitlines())


def test_nothing_released_has_gone_or_changed():
    assert sorted(released() - set(surface.facts())) == []


def test_all_that_is_public_is_in_the_snapshot():
    """To add to it: python tests/compatibility/surface.py"""
    assert sorted(set(surface.facts()) - released()) == []


def test_the_routes_answer():
    opscope.start(port=(port := free_port()))
    url = f"http://127.0.0.1:{port}"
    assert "opscope_info{" in get(f"{url}/metrics")
    assert json.loads(get(f"{url}/profile"))["format"] == "opscope-profile"
    assert get(f"{url}/")


def holds(new, old):
    """Later releases may add keys, and nothing else."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_profile_of_version_1_opens_whole(tmp_path):
    old = json.loads(SAVED.read_text())
    opscope.load(SAVED).save(tmp_path / "again.json")
    new = json.loads((tmp_path / "again.json").read_text())
    assert old["version"] == 1
    assert [key for key in old if not old[key]] == []  # or the next line would prove little
    assert [key for key in old if key != "version" and not holds(new[key], old[key])] == []


def test_a_profile_of_version_1_can_be_shown_and_compared():
    for format in ("text", "html", "summary"):
        assert "QkvProjection" in run("report", SAVED, "--format", format).out
    assert run("diff", SAVED, SAVED, "--fail-over", 5).status == 0
