"""Puts the page in one HTML file, whose content security policy lets it load nothing else."""

import re
import time
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import Any

from otel_opscope.data.profile import Aggregates
from otel_opscope.data.quick_json import quick_json
from otel_opscope.report.page.view import view

_SCRIPTS = (
    *("elements", "state", "parts", "summary", "roofline", "bricks", "timeline"),
    *("changes", "recording", "page"),
)
_URL_SECRETS = re.compile(r"^(https?://)(?:[^/]*@)?([^?#]*).*", re.IGNORECASE | re.DOTALL)


def html_report(profile: Aggregates, source: str = "") -> str:
    """The page of a profile read from `source`. It may be shared, so a URL loses its secrets."""
    source = _URL_SECRETS.sub(r"\1\2", source)
    return page(view_json(view(profile, source, time.time())), live=False)


def view_json(figures: dict[str, Any]) -> str:
    """The figures as JSON with no `<`, so that no name can end the element that holds it."""
    return quick_json(figures, "utf-8").replace("<", "\\u003c")


def page(figures_json: str, *, live: bool) -> str:
    return asset("page.html").format(
        policy=_policy(live),
        style=stylesheet("page"),
        figures=figures_json,
        script=_script(),
    )


def content_policy() -> str:
    """The policy for an HTTP header, which unlike the page's own can forbid framing."""
    return f"{_policy(True)}; frame-ancestors 'none'"


@cache
def asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def stylesheet(name: str) -> str:
    return asset("base.css") + asset(f"{name}.css")


@cache
def _script() -> str:
    return "\n".join(['"use strict";', *(asset(f"{name}.js") for name in _SCRIPTS)])


@cache
def _policy(live: bool) -> str:
    rules = {
        "default-src": "'none'",
        "script-src": _digest(_script()),
        "style-src": _digest(stylesheet("page")),
        "img-src": "data:",
        "connect-src": "'self'" if live else "'none'",
        "base-uri": "'none'",
        "form-action": "'none'",
        "require-trusted-types-for": "'script'",
    }
    return "; ".join(f"{name} {value}" for name, value in rules.items())


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
