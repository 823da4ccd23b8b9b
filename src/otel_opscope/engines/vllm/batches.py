"""Reads vLLM's scheduled batches, and pins notes on them for a worker in another process."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from otel_opscope.engines.scheduler import Batch, Features

_NOTE = "_opscope_note"
features = Features("vLLM")


class Tokens(NamedTuple):
    batch: int
    input: int
    output: int


class Note(NamedTuple):
    number: int
    batch: Batch | None
    """None where there is nothing to run."""
    earlier: list[Tokens]
    """What earlier batches came to. vLLM follows any that gave tokens with another, if empty.

    The engine counts them itself, since Ctrl-C may end the worker between the two.
    """


def pin_note(scheduled: Any, note: Note) -> None:
    """Uses built-in types, which a worker can unpickle without us. Requests stay behind."""
    vars(scheduled)[_NOTE] = (
        note.number,
        note.batch and note.batch[:-1],
        [*map(tuple, note.earlier)],
    )


def note_on(scheduled: Any) -> Note | None:
    if (pinned := vars(scheduled).get(_NOTE)) is None:
        return None
    number, batch, earlier = pinned
    return Note(number, batch and Batch(*batch), [*map(Tokens._make, earlier)])


def cached_lengths(scheduled: Any) -> Iterator[tuple[str, int]]:
    """Each sequence's id, and how many of its tokens are in the cache before this batch."""
    running = scheduled.scheduled_cached_reqs
    return chain(
        ((each.req_id, each.num_computed_tokens) for each in scheduled.scheduled_new_reqs),
        zip(running.req_ids, running.num_computed_tokens, strict=True),
    )


def lengths_in(scheduled: Any) -> list[tuple[int, int]]:
    """Each sequence's cached and new tokens."""
    new = scheduled.num_scheduled_tokens
    return [(cached, new[id]) for id, cached in cached_lengths(scheduled)]
