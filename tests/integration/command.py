"""Runs the `disagg` command as a user does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.transceiver.rig import eventually


@contextmanager
def started(*arguments, program=(sys.executable, "-m", "disagg"), **options):
    command = [*program, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job ignores SIGINT, and so would its children. A handler is not inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, start_new_session=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def disagg(*arguments, **options):
    with started(*arguments, **options) as process:
        out, err = process.communicate()
    eventually(lambda: not members(process))
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def lines(*arguments, **options):
    result = disagg(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def members(process):
    """The live processes of the command's session."""
    found = []
    for other in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                found.append(other)
    return found
