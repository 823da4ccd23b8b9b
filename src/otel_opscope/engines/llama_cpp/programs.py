"""Reads from a command line which of llama.cpp's own programs it runs, and its model's name.

A model is named by `--alias`, or else its file or repository. A draft model is `NAME (draft)`.
"""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import chosen_name
from otel_opscope.engines.llama_cpp.replay import Program

_ALIAS, _FILE = ("-a", "--alias"), ("-m", "--model")
_REPOSITORY = ("-hf", "-hfr", "--hf-repo")
_DRAFT_FILE = ("-md", "--model-draft", "--spec-draft-model")


def name_of_file(path: str) -> str | None:
    """A GGUF file's name without its part number. None for a blob that is named by its hash."""
    found = re.fullmatch(r"(.+?)(-\d{5}-of-\d{5})?\.gguf", os.path.basename(path), re.IGNORECASE)
    return found and found[1]


def program_of(command: Sequence[str]) -> Program:
    tool = os.path.basename(command[0]) if command else ""
    is_own = tool.startswith("llama") and "tts" not in tool  # which has two models, and no draft

    def value_of(options: tuple[str, ...]) -> str:
        """Empty unless it names one model."""
        pairs = pairwise(command)
        values = [value for option, value in pairs if is_own and option in options]
        return values[0] if len(values) == 1 and ("," not in values[0] or options is _ALIAS) else ""

    given = (
        value_of(_ALIAS).partition(",")[0] or name_of_file(value_of(_FILE)) or value_of(_REPOSITORY)
    )

    def name_of(index: int, own_name: str, is_draft: bool) -> str:
        if is_draft:
            return as_label(f"{name_of_file(value_of(_DRAFT_FILE)) or own_name} (draft)", "model")
        return chosen_name(as_label(given or own_name, "model"))

    return Program(name_of, has_drafts=is_own, is_benchmark=is_own and "bench" in tool)
