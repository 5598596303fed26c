"""Inputs of any size for the benchmarks of speed."""

import numpy as np
import soundfile
from scipy.ndimage import gaussian_filter1d

from sedfbda.data.demo_corpus import write_demo_corpus
from sedfbda.events import Event, FrameScores, events_as_scores, merge_overlaps
from sedfbda.formats.event_tables import desed_table
from sedfbda.formats.score_tables import write_score_table
from sedfbda.metrics.reference import Reference
from sedfbda.models import SEDNetwork

CLASSES = tuple("abcdefghij")
CLIPS = {"synthetic": 60, "weak": 40, "unlabeled": 150, "validation": 48}


def corpus(folder, times=1):
    if not (root := folder / f"corpus{times}").exists():
        write_demo_corpus(root, {split: count * times for split, count in CLIPS.items()})
    return root


def noise_file(path, seconds, rate=48_000):
    """`seconds` is a multiple of ten."""
    noise = 0.1 * np.random.default_rng(0).standard_normal(10 * rate)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for _ in range(seconds // 10):
            file.write(noise)
    return path


def hour_of_beeps(path, seed, rate=16_000):
    """Faint noise, and a beep of any pitch in every ten seconds."""
    random, time = np.random.default_rng(seed), np.arange(rate) / rate
    noise = 0.01 * random.standard_normal(10 * rate)
    with soundfile.SoundFile(path, "w", rate, 1) as file:
        for hertz, start in zip(random.uniform(300, 6000, 360), random.integers(9 * rate, size=360), strict=True):
            file.write(noise + np.pad(0.1 * np.sin(2 * np.pi * hertz * time), (start, 9 * rate - start)))
    return path


def quiet_network(embedder=None):
    """The paper's network. It finds few events, as a trained one does."""
    network = SEDNetwork(CLASSES, embedder=embedder)
    network.sed.frames.bias.data -= 3
    return network


def system(clips):
    """Smooth, noisy scores around random events, about as many as DESED has."""
    random, times, truth, scores = np.random.default_rng(0), (np.arange(157) * 0.064).round(6), {}, {}
    for name in (f"{number:06d}" for number in range(clips)):
        onsets, labels = random.uniform(0, 9, 4).round(3), random.choice(CLASSES, 2).tolist() * 2
        truth[name] = merge_overlaps(
            Event(on, min(10, on + round(random.uniform(0.3, 3), 3)), c)
            for on, c in zip(onsets.tolist(), labels, strict=True)
        )
        logits = (
            6 * events_as_scores(truth[name], CLASSES, 10).at(times).values - 4 + 4 * random.standard_normal((156, 10))
        )
        scores[name] = FrameScores(1 / (1 + np.exp(-gaussian_filter1d(logits, 2, axis=0))), times, CLASSES)
    return scores, Reference(truth, dict.fromkeys(truth, 10.0))


def write_system(folder, scores, reference):
    """Returns the options of `evaluate` and `tune` that name the files."""
    for name, clip in scores.items():
        write_score_table(folder / f"scores/{name}.tsv", clip)
    (folder / "truth.tsv").write_text(desed_table(reference.events))
    return "--reference", folder / "truth.tsv", "--scores", folder / "scores"
