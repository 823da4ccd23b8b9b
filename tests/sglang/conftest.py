"""Tests against the real SGLang, which `make test-sglang` installs. Elsewhere they are left out."""

from importlib import metadata

if not any(metadata.distributions(name="sglang")):  # importing it would find this folder
    collect_ignore_glob = ["*.py"]
