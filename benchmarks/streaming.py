"""A stream's events against `detect`'s, on HomeShift's clips joined end to end.

    python -m benchmarks.streaming SOUNDBANK MODEL... [--latencies 0.5 1 2 4]

Give a model of `best.yaml` on HomeShift for each seed.
"""

import argparse
import math
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks import homeshift
from benchmarks.labelling import clips_of
from benchmarks.measuring import show
from sedfbda import Detector
from sedfbda.events import merge_overlaps
from sedfbda.metrics.event_f1 import event_counts, macro_f1, matched_events
from sedfbda.metrics.reference import Reference

RENDERING, CLIPS = 8, 360  # no setting was chosen on this seed
PUSH_SECONDS = 0.01


def joined(soundbank, rendering=RENDERING, count=CLIPS):
    """One recording, and its truth."""
    clips = list(islice(clips_of(soundbank, rendering), count))
    events = [event.shifted(10 * number) for number, (*_, own) in enumerate(clips) for event in own]
    return np.concatenate([audio for _, audio, _ in clips]), Reference({"": merge_overlaps(events)}, {"": 10.0 * count})


def f1(events, reference):
    return macro_f1(event_counts({"": sorted(events)}, reference).sum(0))


def streamed(detector, samples, latency):
    """Each event, with the times in the stream at which its start and its end were told."""
    stream, told, started_at = detector.stream(homeshift.RATE, latency, with_starts=True), {}, {}
    for piece in [*samples.reshape(-1, round(PUSH_SECONDS * homeshift.RATE)), None]:
        for event in stream.flush() if piece is None else stream.push(piece):
            if event.offset == math.inf:
                started_at[event.label] = stream.seconds
            else:
                told[event] = started_at.pop(event.label), stream.seconds
    return told


def delays(told, reference):
    """From the true onset of each event that was found to the telling of its start."""
    for _, label, onset in matched_events({"": sorted(told)}, reference):
        nearest = min((event for event in told if event.label == label), key=lambda event: abs(event.onset - onset))
        yield told[nearest][0] - onset


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("soundbank", type=Path, help="HomeShift's soundbank")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--latencies", type=float, nargs="+", default=[0.5, 1, 2, 4])
    options = parser.parse_args()
    samples, reference = joined(options.soundbank)
    detectors = [Detector.load(model) for model in options.models]
    whole = np.array([f1(detector(samples, homeshift.RATE), reference) for detector in detectors])
    rows = [["detect", whole.mean()]]
    for latency in options.latencies:
        results = [streamed(detector, samples, latency) for detector in detectors]
        scores = np.array([f1(told, reference) for told in results])
        by_model = ", ".join(f"{change:+.3f}" for change in scores - whole)
        starts = np.array([delay for told in results for delay in delays(told, reference)])
        ends = [ended_at - event.offset for told in results for event, (_, ended_at) in told.items()]
        in_time = np.mean(starts <= latency)
        rows.append([latency, scores.mean(), by_model, *np.quantile(starts, [0.5, 0.9]), in_time, np.median(ends)])
    headers = ["Latency", "Event F1", "Against detect", "Start, median", "90%", "Within the latency", "End, median"]
    rows[0] += [None] * (len(headers) - 2)
    show(f"{len(samples) / homeshift.RATE / 60:.0f} minutes", headers, rows, ".3f")


if __name__ == "__main__":
    main()
