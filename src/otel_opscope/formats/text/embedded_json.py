"""Finds JSON objects in text that may have log lines around them."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

_OPENING = re.compile(r'\{\s*"')
_LAST_WORD = re.compile(r"[\w.+\\-]*\s*\Z")  # nothing, or a part of a number, word or escape
# Each failed attempt may read to the end of the text, so their number is limited.
MAX_FALSE_STARTS = 1000


class Damage(ValueError):
    """Says on which line some JSON could not be read, and whether it was only cut short."""

    def __init__(self, error: json.JSONDecodeError, first_line: int) -> None:
        in_a_string = error.msg.startswith("Unterminated")
        self.is_cut = in_a_string or bool(_LAST_WORD.match(error.doc, error.pos))
        problem = "is cut short" if self.is_cut else f"is damaged ({error.msg})"
        self.error = error
        super().__init__(f"the JSON {problem} at line {first_line - 1 + error.lineno}")


class _Respelled(dict[str, Any]):
    """An object whose keys have been put in lower case, and that remembers how they were."""

    as_written: dict[str, Any]


def _with_lower_keys(written: dict[str, Any]) -> dict[str, Any]:
    if all(map(str.islower, written)):
        return written
    lowered = _Respelled((key.lower(), value) for key, value in written.items())
    lowered.as_written = written  # for objects whose keys are the user's own names
    return lowered


def as_written(found: Any) -> Any:
    """An object with the letter case that its keys had in the text. Anything else is unchanged."""
    return getattr(found, "as_written", found)


Decode = Callable[[str, int], tuple[Any, int]]


def decoder(**options: Any) -> Decode:
    """Like `raw_decode`, but a number with more digits than `int` takes is infinite."""
    quick = json.JSONDecoder(**options)
    careful = json.JSONDecoder(**options, parse_int=_integer)

    def decode(text: str, position: int) -> tuple[Any, int]:
        try:
            return quick.raw_decode(text, position)
        except json.JSONDecodeError:
            raise
        except ValueError:
            return careful.raw_decode(text, position)

    return decode


def _integer(digits: str) -> float:
    try:
        return int(digits)
    except ValueError:
        return float(digits)


_decode_any_case = decoder(object_hook=_with_lower_keys)


def json_objects(text: str) -> Iterator[dict[str, Any] | ValueError]:
    """Each outermost object with its keys in lower case, or else why it could not be read."""
    return (found for _, _, found in placed_objects(text))


def placed_objects(
    text: str,
    first_line: int = 1,
    *,
    inside_damage: bool = False,
    decode: Decode = _decode_any_case,
) -> Iterator[tuple[int, int, dict[str, Any] | Damage]]:
    """Each outermost object or fault, with its start and end; if asked, also those in damage."""
    position = false_starts = 0
    while (opening := _OPENING.search(text, position)) and false_starts < MAX_FALSE_STARTS:
        try:
            found, position = decode(text, opening.start())
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            found, false_starts = Damage(error, first_line), false_starts + 1
            position = opening.end() if inside_damage else max(error.pos, opening.end())
        yield opening.start(), position, found


def matching_objects(
    text: str, wanted: Callable[[dict[str, Any]], bool], sign: re.Pattern[bytes], what: str
) -> list[dict[str, Any]]:
    """The wanted objects, at least one. Damage is an error where `sign` shows it may hide one."""
    found = list(json_objects(text))
    matches = [each for each in found if isinstance(each, dict) and wanted(each)]
    damage = [each for each in found if isinstance(each, Damage)]
    if damage:
        whole = json.dumps([each for each in found if isinstance(each, dict)]).encode()
        is_hidden = len(sign.findall(text.encode())) > len(sign.findall(whole))
        if is_hidden or not matches or (found[-1] is damage[-1] and damage[-1].is_cut):
            raise damage[0]
    if not matches:
        raise ValueError(f"it looks like {what}, but no whole JSON object in it is")
    return matches
