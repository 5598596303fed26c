"""How long each command and each documented Python call takes, on a small and a large input.

    python -m benchmarks.waits [JOB ...] [--against CHECKOUT | OTHER_VENV/bin/python] [--rounds N]

A JOB is a name such as `detect/large`, or a prefix such as `detect` or `python`. By default all run but `extra` and
`python/fit/large`, which repeats the work of `fit/large`.

Commands are timed with their start-up, and Python calls without imports. Kernels are compiled and features stored
beforehand. The releases alternate, and each figure is the median of the rounds.
"""

import argparse
import inspect
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks import python_calls
from benchmarks.measuring import show
from benchmarks.workloads import SIZES, Workload

REPOSITORY = Path(__file__).parent.parent
RECIPE = "--config", "best.yaml", "--config", "cpu.yaml"
SHORT_SCHEDULE = tuple(f"--{key}={value}" for key, value in python_calls.SHORT_SCHEDULE.items())
WRITE_MODEL = """
import torch
from sedfbda.models import SEDNetwork, save_model

torch.manual_seed(0)
network = SEDNetwork("abcdefghij")
network.sed.frames.bias.data -= 3
save_model("paper.safetensors", network)
"""

# Each command's arguments, from the release and the workload. Relative outputs go to a temporary directory.
COMMANDS = {
    "check": lambda release, workload: [*RECIPE, *release.get_data_options(workload)],
    "fit": lambda release, workload: [*RECIPE, *SHORT_SCHEDULE, *release.get_data_options(workload)],
    **dict.fromkeys(
        ("validate", "test"),
        lambda release, workload: [
            "--config",
            release.run_directory / "config.yaml",
            *release.get_data_options(workload),
        ],
    ),
    "predict": lambda release, workload: [*COMMANDS["test"](release, workload), "--output", "predictions"],
    "detect": lambda release, workload: [release.paper_model, workload.recording],
    "listen": lambda release, workload: [release.paper_model, workload.stream_recording],
    "suggest": lambda release, workload: [release.run_directory, workload.recording, "--output", "round"],
    "evaluate": lambda release, workload: ["--reference", workload.reference, "--scores", workload.scores],
    "tune": lambda release, workload: [*COMMANDS["evaluate"](release, workload), "--output", "decoder.yaml"],
    "compare": lambda release, workload: [
        *(f"{name}={workload.scores}" for name in ("first", "second")),
        *("--reference", workload.reference),
    ],
    "synthesize": lambda release, workload: [workload.soundbank, "output", "--clips", workload.size.soundscape_count],
    "export": lambda release, workload: [
        release.paper_model if workload.name == "large" else release.run_directory,
        *("--output", "model.onnx"),
    ],
    "cache": lambda release, workload: [release.fill_cache(workload)],
}
# Whole command lines for the large workload. They run only when named, and each is run once untimed first.
EXTRA_COMMANDS = {
    "check-root": lambda release, workload: ["check", workload.corpus],
    "check-channel": lambda release, workload: ["check", workload.corpus, "--data.channel", 1],
    "fit-fast-dev-run": lambda release, workload: [
        *("fit", "--config", "fb_da.yaml"),
        *("--data.root", workload.corpus, "--trainer.fast_dev_run", "true"),
    ],
    "compare-psds": lambda release, workload: ["compare", *COMMANDS["compare"](release, workload), "--metric", "psds1"],
    "detect-two-hours": lambda release, workload: ["detect", release.paper_model, workload.two_hour_recording],
}
STARTUP_ARGUMENTS = {"torch": ("-c", "import torch"), "help": ("-m", "sedfbda", "--help")}
JOBS = [
    *(f"startup/{name}" for name in STARTUP_ARGUMENTS),
    *(f"{command}/{size}" for command in COMMANDS for size in SIZES),
    *(f"python/{call}/{size}" for call in python_calls.CALLS for size in SIZES),
    *(f"extra/{name}" for name in EXTRA_COMMANDS),
]
DEFAULT_JOBS = [job for job in JOBS if not job.startswith(("extra/", "python/fit/large"))]


class Timing(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


class Release:
    """One version of the package. It writes its own models, since it may not read those of another version.

    Args:
        source: A checkout, or the Python executable of an environment that has the package installed.
        directory: A new directory for its files.
        workloads: The inputs, by size.
    """

    def __init__(self, source, directory, workloads):
        directory.mkdir()
        self.directory, self.workloads = directory, workloads
        self.python = sys.executable if source.is_dir() else source.absolute()
        self.environment = os.environ | {
            "PYTHONPATH": str(link_package(source, directory)) if source.is_dir() else "",
            "SEDFBDA_CACHE": str(workloads["large"].cache_directory.with_name("default_cache")),
        }
        self._cached_sizes = set()
        self.run_directory = self.train_small_run()

    def run_python(self, *arguments, directory=None):
        """Return the process's standard output."""
        command = [self.python, "-P", *map(str, arguments)]
        process = subprocess.run(
            command, cwd=directory or self.directory, env=self.environment, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(process.stderr)
        return process.stdout

    @cached_property
    def paper_model(self):
        """The paper's network with random weights. It detects few events, as a trained one does."""
        self.run_python("-c", WRITE_MODEL)
        return self.directory / "paper.safetensors"

    def train_small_run(self):
        """Return the run's directory. Training also compiles the kernels for every job."""
        self.run_python("-m", "sedfbda", "fit", *COMMANDS["fit"](self, self.workloads["small"]))
        return self.directory / "runs/best"

    def fill_cache(self, workload):
        """Return a feature cache that holds the workload's corpus."""
        if workload.name not in self._cached_sizes:
            options = "--data.root", workload.corpus, "--data.cache_dir", workload.cache_directory
            self.run_python("-m", "sedfbda", "check", *RECIPE, *options)
            self._cached_sizes.add(workload.name)
        return workload.cache_directory

    def get_data_options(self, workload):
        return "--data.root", workload.corpus, "--data.cache_dir", self.fill_cache(workload)

    def time_process(self, *arguments):
        with tempfile.TemporaryDirectory(dir=self.directory) as directory:
            wall_start, cpu_start = time.perf_counter(), get_child_cpu_seconds()
            self.run_python(*arguments, directory=directory)
            return Timing(time.perf_counter() - wall_start, get_child_cpu_seconds() - cpu_start)

    def describe_call(self, call, size):
        """Return the call's name and its paths. Its parameters name attributes of `Release` or `Workload`."""
        workload, paths = self.workloads[size], {}
        for name in inspect.signature(python_calls.CALLS[call]).parameters:
            paths[name] = str(getattr(self if hasattr(self, name) else workload, name))
        if "cache_directory" in paths:
            self.fill_cache(workload)
        return call, paths

    def time_jobs(self, jobs):
        """Return the timings by job. `jobs` has one command, or Python calls, which share one process."""
        match jobs[0].split("/"):
            case "python", _, _:
                return self.time_calls(jobs)
            case "startup", name:
                arguments = STARTUP_ARGUMENTS[name]
            case "extra", name:
                arguments = "-m", "sedfbda", *EXTRA_COMMANDS[name](self, self.workloads["large"])
            case command, size:
                arguments = "-m", "sedfbda", command, *COMMANDS[command](self, self.workloads[size])
        return {jobs[0]: self.time_process(*arguments)}

    def time_calls(self, jobs):
        calls = [self.describe_call(*job.split("/")[1:]) for job in jobs]
        timings = json.loads(self.run_python(python_calls.__file__, json.dumps(calls)).splitlines()[-1])
        return {job: Timing(*timing) for job, timing in zip(jobs, timings, strict=True)}


def link_package(checkout, directory):
    """Return an import path with the checkout's package, laid out as when installed: with `configs` inside it."""
    package = directory / "import_path/sedfbda"
    package.mkdir(parents=True)
    for path in (*(checkout / "sedfbda").iterdir(), checkout / "configs"):
        (package / path.name).symlink_to(path.resolve())
    return package.parent


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_jobs(releases, jobs, round_count):
    """Return each job's timings, as a list of rounds for each release."""
    timings = {job: [[] for _ in releases] for job in jobs}
    calls = [job for job in jobs if job.startswith("python/")]
    groups = [[job] for job in jobs if job not in calls] + ([calls] if calls else [])
    for group in groups:
        print(f"Timing {group[0]}", file=sys.stderr, flush=True)
        if group[0].startswith("extra/"):
            for release in releases:
                release.time_jobs(group)
        for _ in range(round_count):
            for index, release in enumerate(releases):
                for job, timing in release.time_jobs(group).items():
                    timings[job][index].append(timing)
    return timings


def summarize_job(rounds_by_release):
    """Return each release's median wall and CPU seconds, then the median ratio of wall times within a round."""
    row = [statistics.median(values) for rounds in rounds_by_release for values in zip(*rounds, strict=True)]
    if len(rounds_by_release) > 1:
        pairs = zip(*rounds_by_release, strict=True)
        row.append(statistics.median(own.wall_seconds / other.wall_seconds for own, other in pairs))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--against", type=Path, help="another checkout, or the Python of another environment")
    parser.add_argument("--rounds", type=int, help="default: 5 if jobs are named, and otherwise 2")
    parser.add_argument("--inputs", type=Path, help="a directory that keeps generated inputs and features for reuse")
    parser.add_argument("--data", type=Path, help="a corpus to use as the large one")
    parser.add_argument("--reference", type=Path, help="a label table to use as the large one")
    parser.add_argument("--scores", type=Path, help="the score tables for --reference")
    options = parser.parse_args()
    if bool(options.reference) != bool(options.scores):
        parser.error("--reference and --scores go together")
    if options.rounds is None:
        options.rounds = 5 if options.jobs else 2
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    matches = {name: [job for job in JOBS if f"{job}/".startswith(f"{name}/")] for name in options.jobs}
    if unknown := [name for name in matches if not matches[name]]:
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    jobs = [job for job in JOBS if any(job in matched for matched in matches.values())] or DEFAULT_JOBS

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        workloads = {size: Workload(size, (options.inputs or directory).resolve() / size) for size in SIZES}
        for attribute, path in (("corpus", options.data), ("reference", options.reference), ("scores", options.scores)):
            if path:
                setattr(workloads["large"], attribute, path.resolve())
        sources = {"this": REPOSITORY} | ({"other": options.against} if options.against else {})
        releases = [Release(source, directory / title, workloads) for title, source in sources.items()]
        timings = measure_jobs(releases, jobs, options.rounds)
    headers = ["Job", *(f"{clock}, {title}" for title in sources for clock in ("Wall", "CPU"))]
    headers += ["Wall ratio"] if options.against else []
    rows = [[job, *summarize_job(timings[job])] for job in jobs]
    show(f"Seconds, median of {options.rounds} rounds", headers, rows)


if __name__ == "__main__":
    main()
