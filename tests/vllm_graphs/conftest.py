"""vLLM's capture code and layers, with no engine or GPU. `make test-vllm` installs vLLM for them.

vLLM chooses its platform once, so these run in another process than its live tests.
"""

import os
from importlib import metadata

import pytest

if not any(metadata.distributions(name="vllm")):
    collect_ignore_glob = ["*.py"]
else:
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.fixture(scope="session", autouse=True)
def without_cpu_kernels():
    """The CPU platform would ask for those of vLLM's CPU build, and turn graphs off."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm.platforms.cpu.CpuPlatform.check_and_update_config", lambda *_: None)
        yield
