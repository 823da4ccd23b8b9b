import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent))

from llama_servers import find_tool
from tiny_gguf import write_model


@pytest.fixture(scope="session")
def tool():
    return find_tool


@pytest.fixture(scope="session")
def gguf_file(tmp_path_factory):
    """Writes NAME.gguf, once."""
    folder = tmp_path_factory.mktemp("gguf")

    def written(name="tiny", **options):
        path = folder / f"{name}.gguf"
        return path if path.exists() else write_model(path, **options)

    return written
