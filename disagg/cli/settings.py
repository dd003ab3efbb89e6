"""A serving command's settings come from flags, then the environment, then a YAML file, under the same names."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from disagg.errors import DisaggError

PREFIX = "DISAGG_"
_MAX_BYTES = 1 << 18
_NULLS = ("", "~", "null", "Null", "NULL")
_ONLY_IN_THE_ENVIRONMENT = ("secret", "api_key")
"""Flags show in the process list, and settings files get shared."""


class Configurable(typer.core.TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given, _, _ = self.make_parser(ctx).parse_args(list(args))
        parameters = {parameter.name: parameter for parameter in self.params if parameter.name}
        if not given.get("help"):
            for name, parameter in parameters.items():
                parameter.envvar = PREFIX + name.upper() if PREFIX + name.upper() in _ours() else None
            commands = [each for each in ctx.parent.command.commands.values() if isinstance(each, Configurable)]
            _check_environment({p.name or "" for each in commands for p in each.params} | {*_ONLY_IN_THE_ENVIRONMENT})
            if path := given.get("config") or os.environ.get(f"{PREFIX}CONFIG"):
                del parameters["config"]
                ctx.default_map = _read(Path(path).expanduser(), parameters)
        return super().parse_args(ctx, args)


def _ours() -> list[str]:
    """Kubernetes sets DISAGG_PORT=tcp://... for a Service named disagg."""
    return [name for name, value in os.environ.items() if name.startswith(PREFIX) and not value.startswith("tcp://")]


def _check_environment(names: set[str]) -> None:
    """Kubernetes and scripts set variables of their own with our prefix, so only a near miss is a mistake."""
    for variable in _ours():
        name = variable.removeprefix(PREFIX).lower()
        if name not in names:
            for near in difflib.get_close_matches(name, names, 1, 0.8):
                raise DisaggError(f"there is no setting {variable}; did you mean {PREFIX}{near.upper()}?")


def _read(path: Path, parameters: dict[str, Any]) -> dict[str, str | list[str]]:
    """Values stay text and are read as flags are, so that YAML cannot turn `no` or `12:30` into something else."""
    import yaml

    where, settings = repr(str(path)), dict[str, Any]()
    for key, value in _entries(path):
        name = str(key.value).lstrip("-").replace("-", "_") if isinstance(key, yaml.ScalarNode) else "?"
        at = f"{where}, line {key.start_mark.line + 1}"
        if name not in parameters:
            raise DisaggError(f"{at}: there is no setting {name[:60].replace('_', '-')!r}; {_advice(name, parameters)}")
        if name in settings:
            raise DisaggError(f"{at}: {key.value} is set twice; keep one")
        many = parameters[name].multiple
        items = value.value if many and isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise DisaggError(f"{at}: give {key.value} {'a list of plain values' if many else 'one plain value'}")
        texts = [item.value for item in items if item.style or item.value not in _NULLS]
        settings[name] = texts if many else next(iter(texts), None)
    return {name: value for name, value in settings.items() if value}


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
