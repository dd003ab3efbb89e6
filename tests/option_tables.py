"""Writes the tables of options in `docs/commands.md` from the options' declarations. `make docs` runs it.

A table follows a line like `<!-- options: bench serve -->`. The engine's options have one table for all commands.
"""

import re
from dataclasses import fields
from pathlib import Path

import typer

from disagg.cli.engine import EngineFlags
from disagg.cli.main import app

PAGE = Path(__file__).parent.parent / "docs/commands.md"
_TABLE = re.compile(r"(<!-- options: ([a-z ]+) -->\n)(?:\|.*\n)*")


def with_fresh_tables(page):
    return _TABLE.sub(lambda match: match[1] + _table(match[2]), page)


def _table(name):
    engine = {field.name for field in fields(EngineFlags)}
    if name == "engine":
        options = [option for option in _options("generate") if option.name in engine]
    else:
        options = _options(name)
        if engine <= {option.name for option in options}:
            options = [option for option in options if option.name not in engine]
    return "| Option | Default | Meaning |\n|---|---|---|\n" + "".join(map(_row, options))


def _options(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    return command.params


def _row(option):
    flags = ", ".join(f"`{flag}`" for flag in (*option.opts, *option.secondary_opts))
    return f"| {flags} | {_default(option)} | {option.help} |\n"


def _default(option):
    if option.required:
        return "required"
    if isinstance(option.default, bool):
        return "on" if option.default else "off"
    return "" if option.default is None else f"`{option.default}`"


if __name__ == "__main__":
    PAGE.write_text(with_fresh_tables(PAGE.read_text()))
