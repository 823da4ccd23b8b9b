"""What a test does when a program that it needs is not installed."""

import os

import pytest


def missing(reason):
    """Skips, unless the run demands the whole stack."""
    (pytest.fail if os.environ.get("REQUIRE_STACK") else pytest.skip)(reason)
