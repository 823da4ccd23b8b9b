"""Tests against the real vLLM, which `make test-vllm` installs. Elsewhere they are left out."""

import json
import os
import sys
from importlib import metadata
from pathlib import Path

import pytest

HERE = Path(__file__).parent

if not any(metadata.distributions(name="vllm")):  # importing it would find this folder
    collect_ignore_glob = ["*.py"]
else:
    sys.path.append(str(HERE))
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)])),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder with the configuration of a small Llama."""
    folder = tmp_path_factory.mktemp("llama")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 256,
        "max_position_embeddings": 256,
        "eos_token_id": None,
        "dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture(scope="session")
def plugged_in():
    from vllm import plugins

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSCOPE_ATTACH", "1")
        patch.setattr(plugins, "plugins_loaded", False)
        plugins.load_general_plugins()


@pytest.fixture
def seen(seen, plugged_in):
    """Faults are swallowed, so it checks that there were none."""
    yield seen
    assert seen.profile.dropped == ()
