from fractions import Fraction
from itertools import pairwise

import librosa
import numpy as np
import pytest
from helpers import write
from scipy import ndimage

from sedfbda import InputError
from sedfbda.decoding import HMM, METHODS, Boxes, Decoder, Median
from sedfbda.decoding.tracks import Intervals, Track
from sedfbda.events import FrameScores, events_as_scores, mean_scores
from sedfbda.metrics.tuning import THRESHOLDS


def clips(random, levels=None):
    scores = {}
    for number in range(8):
        values = random.random((frames := random.integers(1, 70), 2)) if number else random.random((frames := 50, 2))
        values = values if levels is None else np.repeat((values * levels).round() / levels, 3, 0)[:frames]
        scores[str(number)] = FrameScores(values, (np.arange(frames + 1) * 0.064).round(6), ("a", "b"))
    return scores


def assert_events_match(events, is_active, clip, threshold):
    """`is_active` (frames, classes) is the oracle's result, whose runs of mostly background are thresholded."""
    expected = np.array(is_active, bool)
    for column, values in zip(expected.T, clip.values.T, strict=True):
        for run in ndimage.find_objects(ndimage.label(column)[0]):
            if np.mean(values[run] < threshold / 2) > 0.5:
                column[run] = values[run] > threshold
    actual = events_as_scores(events, clip.classes, clip.times[-1]).at(clip.times).values > 0
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("length", "frames"), [(0, 1), (0.192, 3), (0.45, 7), (1.344, 21)])
def test_median_equals_scipy_on_the_thresholded_scores(length, frames):
    scores = clips(np.random.default_rng(frames))
    for name, events in Decoder.uniform("ab", Median(0.4, length))(scores).items():
        padded = np.pad(scores[name].values > 0.4, ((frames, frames), (0, 0)), "symmetric")
        assert_events_match(events, ndimage.median_filter(padded, (frames, 1))[frames:-frames], scores[name], 0.4)


@pytest.mark.parametrize("seed", range(12))
def test_hmm_equals_librosa(seed):
    random = np.random.default_rng(seed)
    scores, (on, off) = clips(random, levels=7 if seed % 2 else None), 10 ** random.uniform(-4, -0.4, 2)
    threshold = 0.5 if seed % 3 else random.uniform(0.2, 0.8)
    for name, events in Decoder.uniform("ab", HMM(threshold, on, off))(scores).items():
        transitions = np.array([[1 - on, on], [off, 1 - off]])
        expected = librosa.sequence.viterbi_binary(scores[name].values.T, transitions, p_state=np.full(2, threshold))
        assert_events_match(events, expected.T, scores[name], threshold)


def plain_boxes(values, half, difference, ratio):
    """The method step by step, in exact fractions, with time counted in half frames."""
    steps = [Fraction(value) for value in values for _ in range(2)]
    change = [sum(steps[t : t + half]) - sum(steps[max(0, t - half) : t]) for t in range(len(steps) + 1)]
    moves = [(t, b > a) for t, (a, b) in enumerate(pairwise([-(10**6), *change, 10**6]), start=-1) if a != b]
    edges = [later if up else t + 1 for (t, up), (later, still_up) in pairwise(moves) if up != still_up]
    boxes = [(on, off) for on, off in zip(edges[::2], edges[1::2], strict=True) if on < off]
    merged = boxes[:1]
    for (on, off), (next_on, next_off) in pairwise(boxes):
        peak, floor = max(steps[on:off] + steps[next_on:next_off]) + 0.001, min(steps[off:next_on]) + 0.001
        closed = peak - floor < (difference or 9) and peak / floor < (ratio or 10**9)
        merged[-1:] = [(merged[-1][0], next_off)] if closed else [merged[-1], (next_on, next_off)]
    return [(on * 0.032, off * 0.032, float(sum(steps[on:off]) / (off - on))) for on, off in merged]


@pytest.mark.parametrize("seed", range(18))
def test_boxes_equal_the_published_method_at_a_threshold_near_zero(seed):
    scores, half = clips(np.random.default_rng(seed), levels=8 if seed % 2 else None), (2, 5, 10)[seed % 3]
    for clip in scores.values():
        clip.values.clip(1 / 64, out=clip.values)  # a score of 0 is background at every threshold
    rule = [(0.3, None), (None, 2.0), (0.0001, None)][seed // 6]
    for name, events in Decoder.uniform("ab", Boxes(1e-9, half * 0.064, *rule))(scores).items():
        expected = [box for box in plain_boxes(scores[name].values[:, 0], half, *rule) if box[2] > 0]
        found = [(event.onset, event.offset, event.confidence) for event in events if event.label == "a"]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def build_ramp_scores(random, times, levels, noise):
    """Return 10 s of one class's scores, interpolated in the log domain and multiplied by noise."""
    edges = (np.arange(157) * 0.064).round(6)
    values = np.exp(np.interp(edges[:-1], times, np.log(levels)) + random.normal(0, noise, 156))
    return FrameScores(values.clip(0, 1)[:, None], edges, ("a",))


@pytest.mark.parametrize(
    "expected", [[(3, 7)], [(4, 5.5)], [(1.5, 8.5)], [(1.2, 3.5), (6.5, 8.8)]], ids=["4s", "1.5s", "7s", "two"]
)
def test_boxes_do_not_merge_background_across_slow_ramps(expected):
    times = [time for onset, offset in expected for time in (onset - 0.6, onset + 0.3, offset - 0.3, offset + 0.6)]
    scores = build_ramp_scores(np.random.default_rng(0), times, [0.05, 1, 1, 0.05] * len(expected), noise=0.03)
    events = Decoder.uniform("a", Boxes(0.4, 0.126, None, 4.0))({"clip": scores})["clip"]
    np.testing.assert_allclose([event[:2] for event in events], expected, atol=0.45)


@pytest.mark.parametrize("seed", range(3))
def test_no_storable_decoder_reports_an_event_that_is_mostly_background(seed):
    random, clip_scores = np.random.default_rng(seed), []
    for _ in range(12):
        ramp_count = random.integers(1, 4)
        floors, peaks = random.uniform(0.002, 0.2, ramp_count), random.uniform(0.4, 1, ramp_count)
        times, levels = np.sort(random.uniform(0, 10, 4 * ramp_count)), np.stack([floors, peaks, peaks, floors], 1)
        clip_scores.append(build_ramp_scores(random, times, levels.ravel(), noise=random.choice([0, 0.02, 0.1])))
    (track,) = Track.each_of(clip_scores, ["a"])
    tuned = [settings for method in METHODS.values() for row in method.grid(0.064) for settings in row]
    untuned = [Boxes(0.4, length, None, 4.0) for length in random.uniform(0.02, 0.45, 5)]
    event_count = 0
    for settings in tuned + untuned:
        for threshold in random.choice(THRESHOLDS, 4, replace=False):
            decoder = Decoder.uniform("a", settings).with_threshold(threshold)
            events = Intervals.of(list(decoder(dict(enumerate(clip_scores))).values()))
            background = track.with_values((track.values < threshold / 2).astype(float))
            assert background.summarise(events)[1].max(initial=0) <= 0.5 + 1e-6, (settings, threshold)
            event_count += len(events.onsets)
    assert event_count > 1000


@pytest.mark.parametrize("method", [Median(0.3, 0.2), HMM(0.4, 1e-12, 0.1), Boxes(0.6, 0.32, 0.2, None)])
def test_yaml_round_trip(method):
    decoder = Decoder.uniform(["0", "no", "Bébé"], method)
    decoder.save("decoder.yaml")
    assert Decoder.load("decoder.yaml") == decoder


def test_decoder_rejects_different_methods():
    with pytest.raises(InputError, match="one method, got median, sebb"):
        Decoder({"a": Boxes(), "b": Median()})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("method: median\nclasses: {a: {treshold: 0.5}}", "treshold"),
        ("method: hmm\nclasses: {a: {switch_on: 2}}", "switch_on"),
        ("method: sebb\nclasses: {a: {background_fraction: 0.6}}", "background_fraction"),
        ("method: magic\nclasses: {a: {}}", "median, hmm, sebb"),
        ("method: median\nformat_version: 2\nclasses: {a: {}}", "Upgrade"),
        ("method: [", "not valid YAML"),
    ],
)
def test_a_bad_decoder_file_is_named(text, named):
    with pytest.raises(InputError, match=f"decoder.yaml.*{named}"):
        Decoder.load(write("decoder.yaml", text))


def test_an_ensemble_is_the_mean_whatever_the_order_of_classes_and_the_frame_rate():
    one = FrameScores(np.array([[1.0, 0.0]]), np.array([0.0, 2]), ("a", "b"))
    other = FrameScores(np.array([[0.2, 0.0], [0.4, 1.0]]), np.array([0.0, 1, 2]), ("b", "a"))
    np.testing.assert_allclose(mean_scores([one, other]).values, [[0.5, 0.1], [1, 0.2]])
    with pytest.raises(InputError, match="differ in the classes b, c"):
        mean_scores([one, FrameScores(one.values, one.times, ("a", "c"))])
