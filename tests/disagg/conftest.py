import signal
import sys

import pytest

from disagg.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and gives its status, output and errors."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["disagg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def refused(command):
    """Gives the one line that the command fails with."""

    def run(*arguments):
        status, out, err = command(*arguments)
        assert status and not out and len(err.splitlines()) == 1, err
        return err

    return run
