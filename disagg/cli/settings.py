"""A serving command's settings come from flags, then the environment, then a YAML file, under the same names."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import typer

from disagg.errors import DisaggError

PREFIX = "DISAGG_"
_MAX_BYTES = 1 << 18
_NULLS = ("~", "null", "Null", "NULL")
_SWITCHES = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_SWITCHES |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_ONLY_IN_THE_ENVIRONMENT = ("secret", "api_key")
"""Flags show in the process list, and settings files get shared."""


class Name(NamedTuple):
    """One of an option's flags, as a setting. A switch has two, such as `reuse` and `no_reuse`."""

    option: Any
    negated: bool


class Configurable(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        if not given.get("help"):
            commands = [each for each in ctx.parent.command.commands.values() if isinstance(each, Configurable)]
            _check_environment({name for each in commands for name in _names(each)} | {*_ONLY_IN_THE_ENVIRONMENT})
            names = _names(self)
            environment = _from_environment(names)
            path = given.get("config") or environment.get("config")
            del names["config"]
            ctx.default_map = (_from_file(Path(path).expanduser(), names) if path else {}) | environment
        return super().parse_args(ctx, args)


def _names(command: Any) -> dict[str, Name]:
    return {
        flag.lstrip("-").replace("-", "_"): Name(option, flag in option.secondary_opts)
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }


def _set(settings: dict[str, Any], name: Name, value: Any, where: str) -> None:
    """Values stay text and are read as flags are, so that YAML cannot turn `no` or `12:30` into something else."""
    option = name.option
    if option.is_flag:
        if (on := _SWITCHES.get(value.strip().lower())) is None:
            raise DisaggError(f"{where} is a switch; set it to true or false")
        value = on != name.negated
    if settings.setdefault(option.name, value) != value:
        raise DisaggError(f"{where} contradicts the setting of its opposite; keep one")


def _variables() -> dict[str, str]:
    """Kubernetes sets DISAGG_PORT=tcp://... for a Service named disagg."""
    return {
        variable: value
        for variable, value in os.environ.items()
        if variable.startswith(PREFIX) and not ("_PORT" in variable and value.startswith("tcp://"))
    }


def _check_environment(names: set[str]) -> None:
    """Kubernetes and scripts set variables of their own with our prefix, so only a near miss is a mistake."""
    for variable in _variables().keys() - {PREFIX + name.upper() for name in names}:
        for near in difflib.get_close_matches(variable.removeprefix(PREFIX).lower(), names, 1, 0.8):
            raise DisaggError(f"there is no setting {variable}; did you mean {PREFIX}{near.upper()}?")


def _from_environment(names: dict[str, Name]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for variable, value in _variables().items():
        if value and (name := names.get(variable.removeprefix(PREFIX).lower())):
            _set(settings, name, value.split() if name.option.multiple else value, variable)
    return settings


def _from_file(path: Path, names: dict[str, Name]) -> dict[str, Any]:
    import yaml

    settings, seen = dict[str, Any](), set[str]()
    for key, value in _entries(path):
        name = str(key.value).lstrip("-").replace("-", "_") if isinstance(key, yaml.ScalarNode) else "?"
        at = f"{str(path)!r}, line {key.start_mark.line + 1}"
        if name not in names:
            raise DisaggError(f"{at}: there is no setting {name[:60].replace('_', '-')!r}; {_advice(name, names)}")
        if name in seen:
            raise DisaggError(f"{at}: {key.value} is set twice; keep one")
        seen.add(name)
        many = names[name].option.multiple
        items = value.value if many and isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise DisaggError(f"{at}: give {key.value} {'a list of plain values' if many else 'one plain value'}")
        if texts := [item.value for item in items if item.value and (item.style or item.value not in _NULLS)]:
            _set(settings, names[name], texts if many else texts[0], f"{at}: {key.value}")
    return settings


def _entries(path: Path) -> list[tuple[Any, Any]]:
    import yaml

    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise DisaggError(f"{str(path)!r} is over {_MAX_BYTES >> 10} KiB; give a file of settings")
        root = yaml.compose(data, yaml.BaseLoader)
    except OSError as error:
        raise DisaggError(f"cannot read {str(path)!r} ({error.strerror}); check the path") from error
    except (yaml.YAMLError, RecursionError) as error:
        # The error's own text quotes the line.
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        why = getattr(error, "problem", None) or getattr(error, "reason", "it is nested too deeply")
        raise DisaggError(f"{str(path)!r}{line} is not valid YAML ({why}); mend it") from error
    if root is None or root.value == "":
        return []
    if not isinstance(root, yaml.MappingNode):
        raise DisaggError(f"{str(path)!r} does not hold settings; write a line for each, like `max-batch-size: 8`")
    return root.value


def _advice(name: str, names: Iterable[str]) -> str:
    if name in _ONLY_IN_THE_ENVIRONMENT:
        return f"give {name.replace('_', '-')}-file, or set {PREFIX}{name.upper()}"
    return f"did you mean {difflib.get_close_matches(name[:60], list(names), 1, 0)[0].replace('_', '-')!r}?"
