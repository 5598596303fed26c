"""Speed and memory of surveys and streams. Run it on a quiet Linux machine.

    python -m benchmarks.season [surveys] [listen] [day]

`day` takes about half an hour.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks import made_up
from benchmarks.measuring import command, show
from sedfbda import Detector, fit
from sedfbda.models import Architecture, FrontEnd, SEDNetwork, save_model

RATE = 44_100


def surveys(folder):
    """Files of 10 s, and `cpu.yaml`'s network."""
    small = Architecture("fb", (16, 32, 32, 64, 64, 64), "relu", rnn_size=64)
    network = SEDNetwork(made_up.CLASSES, (), FrontEnd(hop=1024, hops_per_frame=1, n_mels=64), small)
    network.sed.frames.bias.data[1:] -= 3  # one class is on and off by chance
    save_model(model := folder / "small.safetensors", network)
    clip, rows = made_up.noise_file(folder / "clip.wav", 10, 16_000), []
    for count, jobs in ((2000, 1), (20_000, 1), (20_000, 2)):
        season = folder / f"{count}-{jobs}"
        for number in range(count):
            file = season / f"site{number % 10}" / f"202405{1 + number % 28:02d}_{number % 24:02d}0000_{number}.wav"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(clip)
        arguments = "detect", model, season, "--output", f"{season}.tsv", "--jobs", jobs
        (first, peak), (second, _) = command(*arguments), command(*arguments)
        rows.append([count, jobs, first, peak if jobs == 1 else None, second, second / first])
    show("A survey", ["Files", "Jobs", "First run, s", "Peak MB", "Second run, s", "Its share"], rows)


def listen(folder):
    """The cost of one more minute, so that start-up does not count."""
    save_model(model := folder / "paper.safetensors", made_up.quiet_network())
    short, long = (made_up.noise_file(folder / f"{seconds}.wav", seconds) for seconds in (10, 310))

    def core_seconds(*arguments):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command("listen", model, *arguments)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(before[:2])

    rows = [
        [latency, (core_seconds(long, "--latency", latency) - core_seconds(short, "--latency", latency)) / 300]
        for latency in (0.5, 1, 2, 4)
    ]
    show("`listen` with the paper's model, at 48 kHz", ["Latency", "Share of a core"], rows, ".3f")


def day(folder):
    """A tiny model hears a beep in every ten seconds, for 24 hours, in pushes of any length."""
    random, clock = np.random.default_rng(0), np.arange(10 * RATE) / RATE
    tone = 0.3 * np.sin(2 * np.pi * 1200 * clock)

    def with_beep(onset):
        return (0.05 * random.standard_normal(len(clock)) + tone * (abs(clock - onset - 0.5) < 0.5)).astype(np.float32)

    for number, onset in enumerate(random.uniform(0, 9, 30)):
        soundfile.write(folder / f"{number}.wav", with_beep(onset), RATE)
        (folder / f"{number}.txt").write_text(f"{onset}\t{onset + 1}\tBeep\n")
    tiny = {"filters": [16, 16], "rnn_size": 16, "rnn_layers": 1}
    settings = {"data.root": folder, "model.architecture": tiny, "data.front_end.n_mels": 24, "trainer.max_epochs": 1}
    run = fit("best.yaml", "cpu.yaml", settings, {"adapt.model": None, "trainer.default_root_dir": folder / "run"})

    stream, piece, rows = Detector.load(run.model).stream(RATE), with_beep(4), []
    for hour in range(24):
        began, events = time.process_time(), []
        for _ in range(360):
            for part in np.split(piece, np.sort(random.integers(len(piece), size=5))):
                events += stream.push(part)
        errors = [event.onset - (3600 * hour + 10 * number + 4) for number, event in enumerate(events)]
        memory = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
        rows.append([hour + 1, len(events), np.mean(errors), np.abs(errors).max(), memory, time.process_time() - began])
    headers = ["Hour", "Events", "Mean error of the onsets, s", "Largest", "Memory, MB", "Core-seconds"]
    show("A day, with frames of 0.064 s", headers, rows, ".3f")


def main():
    jobs = {job.__name__: job for job in (surveys, listen, day)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(jobs)} (default: all)")
    torch.manual_seed(0)
    for name in parser.parse_args().jobs or jobs:
        with tempfile.TemporaryDirectory() as folder:
            jobs[name](Path(folder))


if __name__ == "__main__":
    main()
