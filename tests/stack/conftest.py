import sys
from pathlib import Path

import pytest
from missing import missing

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2])]

from collector.local import programs


@pytest.fixture(scope="session")
def program():
    """Finds a program. Without it a test skips, unless the run demands the whole stack."""

    def find(name):
        try:
            return programs.find(name)
        except programs.MissingProgramError as error:
            missing(str(error))

    return find
