"""Makes each call of a diffusers pipeline one request. Its models keep their own names.

Its operation is judged by its class and parts. All that follows its last step is `postprocess`,
except on a GPU, where that holds a wait for the device.
"""

import re
import sys
from functools import partial
from itertools import product
from typing import Any

from torch import nn

from otel_opscope.data.rows import PREPROCESS
from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import Host, chosen_name
from otel_opscope.engines.torch import models
from otel_opscope.engines.torch.naming import source_label
from otel_opscope.engines.torch.whole_calls import (
    WholeCall,
    as_phase,
    as_request,
    is_timed,
    wrap_method,
    wrap_subclasses,
)

_BASES = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.modular_pipelines.modular_pipeline": "ModularPipeline",
}
# By the words in a pipeline's class and in the names of its parts. The first that is found holds.
_OPERATIONS = {
    "Video|video_processor|motion_adapter": "video_generation",
    "Audio|Music|Dance|AceStep|vocoder": "audio_generation",
    "MarigoldDepth": "depth_estimation",
    "LLaDA|DiffusionGemma": "text_completion",
}
# By the name of a part that is no model, the methods with which it prepares an input.
_PREPARING = {
    r"tokenizer.*|feature_extractor|processor": ("__call__",),
    r".*_processor": ("preprocess", "preprocess_video"),
}


class _Diffusion(WholeCall):
    def open(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        parts = {name: part for name, part in vars(owner).items() if part is not None}
        if not any(map(is_timed, parts.values())):
            return
        host, kind = models.host_for("diffusers"), as_label(type(owner).__name__, "name")
        for pattern, methods in _PREPARING.items():
            for name, method in product(filter(partial(re.fullmatch, pattern), parts), methods):
                if not isinstance(parts[name], nn.Module):
                    wrap_method(host, type(parts[name]), method, as_phase(PREPROCESS))
        words = " ".join([kind, *parts])
        found = (each for pattern, each in _OPERATIONS.items() if re.search(pattern, words))
        source = source_label(getattr(owner, "name_or_path", None))
        model = Host.model(chosen_name(source or kind))
        model.note_steps_elsewhere()
        self.serve(model, next(found, "image_generation"))
        self.ends_with_postprocess = owner._execution_device.type == "cpu"


def install(host: Host) -> None:
    models.keep_adapted(host, adapt)


def adapt() -> None:
    wraps = {"__call__": as_request(_Diffusion)}
    for module, name in _BASES.items():
        if base := getattr(sys.modules.get(module), name, None):
            models.adapt_once(f"diffusers {name}", partial(wrap_subclasses, base=base, wraps=wraps))
