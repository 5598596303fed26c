"""Commands in processes of their own, forked from one that has done the slow imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess

import pytest
from helpers import end_runs_quickly

from sedfbda.cli.main import program

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["sedfbda.cli.fit", "torch._dynamo", "pytest"])


def run_forked(arguments, environment, timeout=300, killed_at=None):
    """As `subprocess.run` with a new session. Each file that it puts in place has two moments to be `killed_at`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "out"), Path(folder, "err")
        process = CONTEXT.Process(target=_command, args=(arguments, environment, outputs, killed_at))
        process.start()
        process.join(timeout)
        process.kill()
        return CompletedProcess(arguments, process.exitcode, *(file.read_text() for file in outputs))


def _command(arguments, environment, outputs, killed_at):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for descriptor, file in enumerate(outputs, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = arguments
    end_runs_quickly(pytest.MonkeyPatch())
    if killed_at:
        _kill_at(killed_at)
    program()


def _kill_at(moment):
    moments, replace = count(1), Path.replace

    def pass_a_moment():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def replace_or_die(path, target):
        pass_a_moment()
        replace(path, target)
        pass_a_moment()

    Path.replace = replace_or_die
