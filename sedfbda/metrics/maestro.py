"""Scoring MAESTRO as DCASE 2024 does: its overlapping clips are joined into their recordings, second by second."""

import math
from collections import defaultdict

import numpy as np

from sedfbda.errors import InputError
from sedfbda.events import FrameScores, ScoresByClip, merge_overlaps
from sedfbda.formats.maestro import RANKED_CLASSES, place_in_recording
from sedfbda.metrics.evaluation import Evaluation, SystemOutput, evaluate
from sedfbda.metrics.reference import Reference


def evaluate_maestro(scores: ScoresByClip, reference: Reference) -> Evaluation:
    """mpAUC and the segment F1 at 0.5, over the classes that the challenge ranks. Its clips are the recordings."""
    classes = [label for label in reference.classes if label in RANKED_CLASSES]
    if not classes:
        raise InputError("The reference has none of the MAESTRO classes that DCASE 2024 ranks. Check its path.")
    starts: dict[str, dict[str, int]] = defaultdict(dict)
    for clip in reference.events:
        recording, start = place_in_recording(clip)
        starts[recording][clip] = start
    joined, events, durations = {}, {}, {}
    for recording, clips in starts.items():
        durations[recording] = max(start + reference.durations[clip] for clip, start in clips.items())
        parts = [(start, scores[clip].select(classes)) for clip, start in clips.items()]
        joined[recording] = _joined(parts, durations[recording])
        events[recording] = merge_overlaps(
            event.shifted(start)
            for clip, start in clips.items()
            for event in reference.events[clip]
            if event.label in classes
        )
    whole = Reference(events, durations, is_learnt=reference.is_learnt)
    return evaluate(SystemOutput.decode(joined), whole, ["segment_f1", "mpauc"])


def _joined(parts: list[tuple[int, FrameScores]], duration: float) -> FrameScores:
    """Each second gets the mean over the clips that hold it, which start at the given seconds."""
    seconds, classes = math.ceil(duration), parts[0][1].classes
    sums, counts = np.zeros((seconds, len(classes))), np.zeros((seconds, 1))
    for start, clip in parts:
        means = _means_by_second(clip)[: seconds - start]
        sums[start : start + len(means)] += means
        counts[start : start + len(means)] += 1
    return FrameScores(sums / counts.clip(1), np.r_[np.arange(seconds), duration], classes)


def _means_by_second(clip: FrameScores) -> np.ndarray:
    edges = np.r_[np.arange(math.ceil(clip.times[-1])), clip.times[-1]]
    integrals = np.pad((clip.values * np.diff(clip.times)[:, None]).cumsum(0), ((1, 0), (0, 0)))
    at_edges = np.stack([np.interp(edges, clip.times, column) for column in integrals.T], 1)
    return (np.diff(at_edges, axis=0) / np.diff(edges)[:, None]).round(9)
