"""Checks the import contracts of `pyproject.toml`. import-linter itself cannot be run with `python -m`."""

from importlinter.cli import lint_imports_command

if __name__ == "__main__":
    lint_imports_command()
