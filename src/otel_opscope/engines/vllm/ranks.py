"""Which of an engine's workers records, and under what name."""

from typing import Any

from otel_opscope.data.vocabulary import as_label
from otel_opscope.engines.interface import chosen_name


def records(config: Any, rank: int) -> bool:
    """True for the worker that answers the scheduler: the first of the last pipeline stage.

    Times and floors are therefore those of its shards. Data-parallel engines add up.
    """
    parallel = config.parallel_config
    stage: int = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    ranks: int = stage * parallel.pipeline_parallel_size
    return rank % ranks == ranks - stage


def model_name(config: Any) -> str:
    return chosen_name(as_label(config.model_config.served_model_name, "model"))
