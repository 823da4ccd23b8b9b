"""Describes what programs can depend on. Run it to add today's surface to the released one."""

import dataclasses
import inspect
import re
from importlib.metadata import distribution
from pathlib import Path

import otel_opscope as opscope
from otel_opscope import testing
from otel_opscope.cli import main
from otel_opscope.export import catalogue
from otel_opscope.runtime.settings import Settings
from otel_opscope.writers import WRITERS

RELEASED = Path(__file__).with_name("surface.txt")
# Of the objects that timers give. Their other attributes are ours.
_HANDLES = {
    "brick": ("record",),
    "thunk": ("record",),
    "tile": ("record",),
    "phase": ("record",),
    "step": ("record",),
    "request": ("record", "start"),
}
_ENTERED = {
    "brick": ("flops", "bytes", "elements", "bytes_in", "bytes_out"),
    "phase": ("gpu_seconds",),
    "step": ("add_tokens", "gpu_seconds"),
    "request": ("add_tokens", "stop_waiting", "end"),
}


def facts():
    """One line each. A release may add lines, and may never lose one."""
    return sorted({*_python(), *_commands(), *_settings(), *_telemetry(), *_entry_points()})


def _callable(name, function):
    try:
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name != "self"
        ]
    except ValueError:  # written in C
        yield f"python {name}()"
        return
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    required += [p.name for p in parameters if p.default is p.empty and p.kind == p.KEYWORD_ONLY]
    yield f"python {name}() requires: {', '.join(required) or 'nothing'}"
    for position, each in enumerate(parameters):
        default = "" if each.default is each.empty else f" = {each.default!r}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"python {name}() takes {each.name}{default}"
        if each.kind <= each.POSITIONAL_OR_KEYWORD:
            yield f"python {name}() argument {position} is {each.name}"


def _member(name, value):
    yield from _callable(name, value) if callable(value) else [f"python {name}"]


def _python():
    for prefix, module in (("", opscope), ("testing.", testing)):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.isclass(value):
                yield from _member(prefix + name, value)
                continue
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            yield from (f"python {prefix}{name}.{each.name}" for each in fields)
            for member in dir(value):
                if not member.startswith("_"):
                    yield from _member(f"{prefix}{name}.{member}", getattr(value, member))
    for name, members in _HANDLES.items():
        timer = getattr(opscope, name)("macro")
        for member in members:
            yield from _member(f"{name}(...).{member}", getattr(timer, member))
        with timer as entered:
            for member in _ENTERED.get(name, ()):
                yield from _member(f"with {name}(...) as it: it.{member}", getattr(entered, member))


def _commands():
    for name in main.COMMANDS:
        (commands,) = main._parser(name)._subparsers._group_actions
        yield f"command {name}"
        positionals = 0
        for action in commands.choices[name]._actions:
            positionals += not action.option_strings
            for flag in action.option_strings or [f"argument {positionals}"]:
                # Older Pythons mark as required what may be empty.
                needed = (
                    "needs" if action.required and action.nargs not in ("...", "*") else "takes"
                )
                yield f"command {name} {needed} {flag}"
                yield from (f"command {name} {flag} may be {each}" for each in action.choices or ())
    yield from (f"format {name}" for name in WRITERS)


def _settings():
    yield from (f"setting {name} = {value!r}" for name, value in vars(Settings()).items())
    for source in Path(opscope.__file__).parent.rglob("*.py"):
        names = set(re.findall(r'"(OPSCOPE_[A-Z_]+)"', source.read_text()))
        yield from (f"variable {name}" for name in names - {"OPSCOPE_HUB", "OPSCOPE_REPORT"})


def _telemetry():
    for metric in catalogue.METRICS:
        yield f"metric {metric.prometheus_name} is the {metric.kind} {metric.name} [{metric.unit}]"
        yield from (f"metric {metric.prometheus_name} has {label}" for label in metric.labels)
    for name, attributes in vars(catalogue).items():
        if name.endswith("_ATTRIBUTES"):
            yield from (f"attribute {each.name}" for each in attributes)


def _entry_points():
    for each in distribution("otel-opscope").entry_points:
        yield f"entry point {each.group} {each.name}"


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *facts()})))
