"""What the benchmarks of speed share."""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate


def seconds(work, repeats=1, clock=time.perf_counter):
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return statistics.median(times)


def run_python(*arguments, python=sys.executable):
    """It does not import from the current folder, which may be another release's."""
    done = subprocess.run([python, "-P", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def command(*arguments):
    """Run `sedfbda`, and return its seconds and peak memory in MB."""
    with tempfile.NamedTemporaryFile("r") as peak:
        # A child's own high-water mark: getrusage would count this process's memory at the fork.
        program = (
            "import atexit; from sedfbda.cli.main import program\n"
            "peak = lambda: open('/proc/self/status').read().split('VmHWM:')[1].split()[0]\n"
            f"atexit.register(lambda: open({peak.name!r}, 'w').write(peak())); program()"
        )
        return seconds(lambda: run_python("-c", program, *arguments)), int(peak.read()) / 1024


def in_fresh_process(job, *arguments):
    """So that no job's memory, or setting of the allocator, reaches another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(job, *arguments).result()


def show(title, headers, rows, numbers=".2f"):
    print(f"\n{title}\n\n{tabulate(rows, headers, 'github', floatfmt=numbers)}", flush=True)
