import os
import sys
from pathlib import Path

import pytest

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2])]

from collector.local import programs


@pytest.fixture(scope="session")
def program():
    """Finds a program. Without it a test skips, unless the run demands the whole stack."""

    def find(name):
        try:
            return programs.find(name)
        except programs.MissingProgramError as error:
            (pytest.fail if os.environ.get("REQUIRE_STACK") else pytest.skip)(str(error))

    return find
