"""Suggested labels against random ones, in a pool of HomeShift's target clips. The true labels stand in for a user.

    python -m benchmarks.labelling SOUNDBANK [--seeds 3] [--jobs 2] [--output runs/labelling]

The same command resumes it. Options that are not listed go to `sedfbda fit`.
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from pathlib import Path

import numpy as np
import soundfile
from tabulate import tabulate

from benchmarks import homeshift
from benchmarks.table import start_worker
from sedfbda import Detector, InputError, fit, suggest
from sedfbda.audio import Recording
from sedfbda.audio.finding import SPANS
from sedfbda.events import Event, crop_events
from sedfbda.files import write_json, write_text
from sedfbda.formats.event_tables import audacity_labels
from sedfbda.formats.rounds import CORRECTED, ReelSpan, read_spans, spans_table
from sedfbda.metrics.bootstrap import resampled_scores, summarise
from sedfbda.metrics.evaluation import SystemOutput
from sedfbda.metrics.reference import Reference
from sedfbda.reports.text import comparison_cells
from sedfbda.runs.config import CommandLine
from sedfbda.runs.run import Run

RENDERING = 5  # no setting was chosen on this seed, or on the next two
CLIPS = {"pool": 400, "test": 400}
FIRST_CLIPS, ROUND_MINUTES, STRETCH_SECONDS = 18, 2, 4.992
LEFT_OUT = ["Dog", "Frying", "Sneeze", "Microwave", "Baby_cry"]  # of the first labels, by seed
SHORT = {"trainer.max_epochs": 3, "trainer.enable_progress_bar": False, "adapt.model": None}
RETRAINING = {"trainer.max_epochs": 1}
ARMS = {
    "first": "The first 3 minutes",
    "random4": "+ 4 random minutes",
    "random8": "+ 8 random minutes",
    "suggested2": "+ a round of 2 suggested minutes",
    "suggested4": "+ a second round",
    "retrained4": "The same, going on from the last model",
}


def clips_of(bank, seed):
    """Without end."""
    for number in count():
        audio, events = homeshift.render(bank, "validation", number, seed)
        yield f"{number:05d}.wav", audio, [Event(*event) for event in events]


def rendered(options, name):
    """A folder of clips, and their events, which lie outside it."""
    folder, table = options.output / name, options.output / f"{name}.json"
    if not table.exists():
        folder.mkdir(parents=True, exist_ok=True)
        truth = {}
        for clip, audio, events in islice(clips_of(options.soundbank, RENDERING + (name == "test")), CLIPS[name]):
            soundfile.write(folder / clip, audio, homeshift.RATE)
            truth[clip] = events
        write_json(table, truth)
    return folder, {clip: list(map(Event._make, events)) for clip, events in json.loads(table.read_text()).items()}


def write_first_labels(options, folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    clips = clips_of(options.soundbank, 1000 * (RENDERING + 2) + seed)
    lacking = (clip for clip in clips if all(event.label != LEFT_OUT[seed] for event in clip[2]))
    for clip, audio, events in islice(lacking, FIRST_CLIPS):
        soundfile.write(folder / clip, audio, homeshift.RATE)
        write_text((folder / clip).with_suffix(".txt"), audacity_labels(events))


def answer(folder, truth):
    """Label a round as a careful user would. Returns the events."""
    events = [
        event.shifted(span.reel_onset)
        for span in read_spans(folder)
        for event in crop_events(truth[span.filename], span.onset, span.offset)
    ]
    write_text(folder / CORRECTED[0], audacity_labels(events))
    return events


def write_random_rounds(folders, pool, truth, seed):
    """Stretches of 5 s, each from another clip."""
    random = np.random.default_rng(seed)
    clips = iter(random.permutation(sorted(truth)))
    for folder in folders:
        spans = []
        for number in range(int(60 * ROUND_MINUTES / STRETCH_SECONDS)):
            clip, onset = str(next(clips)), 0.064 * random.integers(79)
            place = onset, onset + STRETCH_SECONDS, number * (STRETCH_SECONDS + 1)
            spans.append(
                ReelSpan(clip, *place, "random", Recording(pool / clip).fingerprint(), str(pool.resolve() / clip))
            )
        write_text(folder / SPANS, spans_table(spans))
        answer(folder, truth)


def train_seed(options, settings, seed):
    """Returns the left-out class's events in the first suggested round, and in the first random one."""
    home, (pool, truth) = options.output / f"seed{seed}", rendered(options, "pool")
    write_first_labels(options, home / "labelled", seed)

    def train(arm, rounds, *configs):
        own = {"data.root": home / "labelled", "data.reviews": rounds or None, "seed_everything": seed}
        print(home / arm, flush=True)
        return fit(
            "best.yaml",
            "cpu.yaml",
            SHORT,
            CommandLine(settings),
            own,
            *configs,
            {"trainer.default_root_dir": home / arm},
        )

    run, rounds = train("first", []), []
    for arm in ("suggested2", "suggested4"):
        rounds.append(home / "suggested" / arm)
        if not rounds[-1].exists():
            suggest(run, pool, rounds[-1], ROUND_MINUTES)
        answer(rounds[-1], truth)
        last, run = run, train(arm, rounds)
    train("retrained4", rounds, RETRAINING, {"model.weights": last.path})

    random_rounds = [home / "random" / str(number) for number in range(4)]
    write_random_rounds(random_rounds, pool, truth, seed)
    train("random4", random_rounds[:2])
    train("random8", random_rounds)
    return [sum(event.label == LEFT_OUT[seed] for event in answer(one, truth)) for one in (rounds[0], random_rounds[0])]


def measure(options):
    """Each arm's `resampled_scores` for each seed, through `Detector`."""
    folder, truth = rendered(options, "test")
    reference, scores = Reference(truth, dict.fromkeys(truth, 10.0)), {arm: [] for arm in ARMS}
    for arm in ARMS:
        for seed in range(options.seeds):
            detector = Detector.load(options.output / f"seed{seed}" / arm)
            found = dict(zip(truth, detector.score_each(folder / clip for clip in truth), strict=True))
            scores[arm].append(resampled_scores(SystemOutput(detector.decoder(found)), reference))
    return scores


def report(options, scores, new_events):
    rows = []
    for arm, name in ARMS.items():
        runs = [Run(options.output / f"seed{seed}" / arm) for seed in range(options.seeds)]
        seconds = np.mean([run.metrics["stages"]["mean_teacher"]["seconds"] for run in runs])
        cells = [
            comparison_cells(summarise(scores[arm], scores[other]), ".1f", 100) for other in ("random4", "random8")
        ]
        rows.append([name, cells[0][0], cells[0][1], cells[1][1], f"{seconds:.0f}"])
    headers = ["Labels", "Event F1 in percent", "Against 4 random minutes", "Against 8", "Training, s"]
    suggested, random = zip(*new_events, strict=True)
    text = (
        f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n\n"
        f"Events of the left-out class in the first round, by seed: {suggested} suggested, {random} at random.\n"
    )
    write_text(options.output / "table.md", text)
    print(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("soundbank", type=Path, help="HomeShift's soundbank")
    parser.add_argument("--seeds", type=int, default=3, choices=range(1, len(LEFT_OUT) + 1))
    parser.add_argument("--jobs", type=int, default=1, help="seeds at once, on one core each")
    parser.add_argument("--output", type=Path, default="runs/labelling")
    options, settings = parser.parse_known_args(arguments)
    for name in CLIPS:
        rendered(options, name)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), start_worker, (1,)) as workers:
        jobs = [workers.submit(train_seed, options, settings, seed) for seed in range(options.seeds)]
        new_events = [job.result() for job in jobs]
    report(options, measure(options), new_events)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"Error: {error}")
