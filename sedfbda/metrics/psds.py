"""The exact PSDS over all thresholds. It equals sed_scores_eval's.

As the threshold falls, detections appear, and vanish into longer ones. Each is judged once, and what it adds to
the true and false positives is recorded at the two thresholds. A running sum of those changes is the ROC.

Sorting and searching stay outside the compiled loops, because numba takes seconds to compile them.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from sedfbda.compiled import compiled
from sedfbda.decoding.tracks import Intervals, Track
from sedfbda.events import ScoresByClip
from sedfbda.metrics.reference import Reference, Scenario

HIT, FALSE_POSITIVE = -2, -1  # kinds of change. A cross-trigger's kind is the index of the other class
NO_PARENT = -1


class Curve(NamedTuple):
    """A staircase of recall over false positives an hour."""

    false_rate: np.ndarray
    recall: np.ndarray

    def at(self, false_rates: np.ndarray) -> np.ndarray:
        return np.r_[0, self.recall][np.searchsorted(self.false_rate, false_rates, "right")]

    def area(self, scenario: Scenario) -> float:
        widths = np.diff(np.r_[self.false_rate, np.inf].clip(max=scenario.max_efpr))
        return float(self.recall @ widths / scenario.max_efpr)


def overall_curve(curves: Collection[Curve], scenario: Scenario) -> Curve:
    """The PSD-ROC: the classes' mean recall, less their deviation. Its area is the PSDS."""
    rates = np.concatenate([curve.false_rate for curve in curves])
    order = rates.argsort(kind="stable")
    is_last = np.diff(rates[order], append=np.inf) > 0

    def mean_of(power: int) -> np.ndarray:
        steps = np.concatenate([np.diff(curve.recall**power, prepend=0) for curve in curves])
        return steps[order].cumsum()[is_last] / len(curves)

    mean = mean_of(1)
    deviation = np.sqrt((mean_of(2) - mean**2).round(13).clip(0))
    return Curve(rates[order][is_last], (mean - scenario.alpha_st * deviation).clip(0))


class CrossTriggers:
    """The reference's events in groups, one for each class that a clip has. Only those can be cross-triggered."""

    def __init__(self, reference: Reference) -> None:
        numbers = {label: number for number, label in enumerate(reference.classes)}
        groups = defaultdict(list)
        for clip, events in enumerate(reference.events.values()):
            for event in events:
                groups[clip, numbers[event.label]].append(event)
        self.events, self.count = Intervals.of(list(groups.values())), len(numbers)
        self.clips, self.classes = np.array(list(groups)).T
        self.hours = np.bincount(self.events.clips, self.events.offsets - self.events.onsets) / 3600

    def among(self, onsets: np.ndarray, offsets: np.ndarray, clips: np.ndarray, share: float) -> np.ndarray:
        """Each detection that lies by `share` within a class's events, and that class: (2, cross-triggers)."""
        first, last = np.searchsorted(self.clips, clips), np.searchsorted(self.clips, clips, "right")
        detections = np.repeat(np.arange(len(clips)), last - first)
        groups = np.arange(len(detections)) + (last - (last - first).cumsum())[detections]
        spans = onsets[detections], offsets[detections]
        triggers = compute_covered_seconds(*spans, groups, self.events) >= (share * (spans[1] - spans[0])).round(6)
        return np.stack([detections[triggers], self.classes[groups[triggers]]])

    def costs(self, own: int, weights: np.ndarray) -> np.ndarray:
        """What a cross-trigger of each class adds to the mean rate over the classes other than `own`, (classes,)."""
        hours = np.bincount(self.classes, self.hours * weights[self.clips], self.count)
        hours[own] = 0
        return (hours > 0) / (hours.clip(1e-12) * max(1, np.count_nonzero(hours)))


class ThresholdSweep:
    """One class's outcomes at every threshold, from which the curve of any weighting of the clips follows.

    Each change has a level, a clip and a kind: a hit, a false positive, or the index of a cross-triggered class.
    """

    def __init__(
        self,
        track: Track,
        truth: Intervals,
        durations: np.ndarray,
        scenario: Scenario,
        cross: CrossTriggers | None = None,
        own: int = 0,
    ) -> None:
        self.scenario, self.durations, self.events_per_clip = scenario, durations, np.diff(truth.bounds)
        self.cross, self.own = cross, own
        detections = _find_detections(track)
        onsets, offsets, clips = detections.onsets, detections.offsets, detections.clips
        required_seconds = (scenario.dtc_threshold * (offsets - onsets)).round(6)
        is_relevant = compute_covered_seconds(onsets, offsets, clips, truth) >= required_seconds
        hit_indices, hits = _compute_hit_changes(detections, np.flatnonzero(is_relevant), truth, scenario.gtc_threshold)
        wrong = np.flatnonzero(~is_relevant)
        kinds = np.full(len(wrong), FALSE_POSITIVE)
        if cross and scenario.cttc_threshold:
            triggers, classes = cross.among(onsets[wrong], offsets[wrong], clips[wrong], scenario.cttc_threshold)
            wrong, kinds = np.r_[wrong, wrong[triggers]], np.r_[kinds, classes]
        self._keep_net_changes(
            detections,
            indices=np.r_[hit_indices, wrong, detections.parents[wrong]],
            kinds=np.r_[np.full(len(hits), HIT), kinds, kinds],
            changes=np.r_[hits, np.ones(len(wrong)), -np.ones(len(wrong))],
        )

    def _keep_net_changes(
        self, detections: _Detections, indices: np.ndarray, kinds: np.ndarray, changes: np.ndarray
    ) -> None:
        """Sum the `changes` of each kind at the appearance of detection `indices`, and sort them by falling level.

        All three are (changes,). Most cancel, since a detection vanishes just where its parent appears.
        """
        kind_count = kinds.max(initial=0) + 1 - HIT
        keys = indices * kind_count + kinds - HIT
        order = keys.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-np.inf))
        sums, representatives = np.add.reduceat(changes[order], starts), order[starts]
        kept = np.flatnonzero((sums != 0) & (indices[representatives] != NO_PARENT))
        kept = kept[np.argsort(-detections.levels[indices[representatives[kept]]], kind="stable")]
        indices, self.kinds, self.changes = indices[representatives[kept]], kinds[representatives[kept]], sums[kept]
        self.clips = detections.clips[indices]
        self.is_last_of_level = np.diff(detections.levels[indices], append=-np.inf) < 0

    def curve(self, weights: np.ndarray | None = None) -> Curve:
        """The ROC when clip k counts `weights[k]` times."""
        weights = np.ones(len(self.durations)) if weights is None else weights
        hours = max(1e-12, self.durations @ weights / 3600)
        costs = self.scenario.alpha_ct * self.cross.costs(self.own, weights) if self.cross else np.zeros(0)
        points = np.zeros((2, len(self.changes) + 1))  # the first is the origin
        changes = self.changes, self.clips, self.kinds, self.is_last_of_level
        point_count = _fill_roc_points(*changes, weights, hours, costs, self.scenario.max_efpr, *points)
        false_rate, hits = points[:, points[0, :point_count].argsort(kind="stable")]
        return Curve(false_rate, np.maximum.accumulate(hits) / max(1, self.events_per_clip @ weights))


def threshold_sweeps(
    scores: ScoresByClip, reference: Reference, scenario: Scenario
) -> Iterator[tuple[str, ThresholdSweep]]:
    """Each of the reference's classes with its sweep."""
    classes, cross = reference.classes, CrossTriggers(reference) if scenario.cttc_threshold else None
    truths = Intervals.each_of(list(reference.events.values()), classes)
    durations = np.array([reference.durations[name] for name in reference.events])
    tracks = Track.each_of([scores[name].select(classes) for name in reference.events], classes)
    for own, (track, truth) in enumerate(zip(tracks, truths, strict=True)):
        yield classes[own], ThresholdSweep(track, truth, durations, scenario, cross, own)


@compiled
def _fill_roc_points(
    changes: np.ndarray,
    clips: np.ndarray,
    kinds: np.ndarray,
    is_last_of_level: np.ndarray,
    weights: np.ndarray,
    hours: float,
    cross_trigger_costs: np.ndarray,
    max_false_rate: float,
    false_rates: np.ndarray,
    hit_counts: np.ndarray,
) -> int:
    """Write the operating points up to `max_false_rate` into the last two arrays from index 1, and return their count.

    The first four arrays are (changes,), `weights` is (clips,) and `cross_trigger_costs` is (classes,).
    """
    hits = false_positives = cross_trigger_rate = 0.0
    point_count = 1
    for index in range(len(changes)):
        change, kind = changes[index] * weights[clips[index]], kinds[index]
        hits += change * (kind == HIT)
        false_positives += change * (kind == FALSE_POSITIVE)
        if kind >= 0:
            cross_trigger_rate += change * cross_trigger_costs[kind]
        # Rounding removes the residue of cross-triggers that have appeared and vanished.
        false_rate = false_positives / hours + np.rint(cross_trigger_rate * 1e7) / 1e7
        if false_rate <= max_false_rate and is_last_of_level[index]:
            false_rates[point_count], hit_counts[point_count] = false_rate, hits
            point_count += 1
    return point_count


class _Detections(NamedTuple):
    """Every run of frames that some threshold detects, as arrays (detections,).

    A detection appears when the threshold falls below its level. It vanishes when its parent appears, which is the
    shortest detection that contains it.
    """

    onsets: np.ndarray
    offsets: np.ndarray
    clips: np.ndarray
    levels: np.ndarray
    parents: np.ndarray


def _find_detections(track: Track) -> _Detections:
    indices, levels = np.empty((4, len(track.values)), np.int64), np.empty(len(track.values))
    count = _fill_detections(track.values, track.bounds, levels, *indices)
    first_frames, last_frames, parents, _ = indices[:, :count]
    clips = np.searchsorted(track.bounds, first_frames, "right") - 1
    return _Detections(track.onsets[first_frames], track.offsets[last_frames], clips, levels[:count], parents)


@compiled
def _fill_detections(
    values: np.ndarray,
    bounds: np.ndarray,
    levels: np.ndarray,
    first_frames: np.ndarray,
    last_frames: np.ndarray,
    parents: np.ndarray,
    stack: np.ndarray,
) -> int:
    """Write the detections into the last five arrays (frames,), and return their count.

    `stack` holds the detections that contain the current frame, in order of rising level.
    """
    count = 0
    for clip in range(len(bounds) - 1):
        depth = 0
        for frame in range(bounds[clip], bounds[clip + 1] + 1):
            is_past_end = frame == bounds[clip + 1]
            level = -np.inf if is_past_end else values[frame]
            start = frame
            while depth and levels[stack[depth - 1]] > level:
                depth -= 1
                ended = stack[depth]
                start, last_frames[ended] = first_frames[ended], frame - 1
                if depth and levels[stack[depth - 1]] >= level:
                    parents[ended] = stack[depth - 1]
                else:  # its parent is pushed below
                    parents[ended] = NO_PARENT if is_past_end else count
            if not is_past_end and (not depth or levels[stack[depth - 1]] < level):
                stack[depth], first_frames[count], levels[count] = count, start, level
                depth += 1
                count += 1
    return count


def _find_overlapping_events(
    onsets: np.ndarray, offsets: np.ndarray, clips: np.ndarray, events: Intervals
) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices (detections,) of the `events` that each detection overlaps."""
    event_clips = events.clips
    # NumPy orders complex numbers lexicographically: here by clip, then by time.
    starts = np.searchsorted(event_clips + 1j * events.offsets, clips + 1j * onsets, "right")
    stops = np.searchsorted(event_clips + 1j * events.onsets, clips + 1j * offsets)
    return starts, stops


def compute_covered_seconds(
    onsets: np.ndarray, offsets: np.ndarray, clips: np.ndarray, events: Intervals
) -> np.ndarray:
    """Return the seconds (detections,) of each detection that lie within `events`."""
    starts, stops = _find_overlapping_events(onsets, offsets, clips, events)
    overlapping = np.flatnonzero(starts < stops)
    starts, stops = starts[overlapping], stops[overlapping]
    cumulative_seconds = np.r_[0, (events.offsets - events.onsets).cumsum()]
    seconds_before = (onsets[overlapping] - events.onsets[starts]).clip(0)
    seconds_after = (events.offsets[stops - 1] - offsets[overlapping]).clip(0)
    seconds = np.zeros(len(onsets))
    seconds[overlapping] = cumulative_seconds[stops] - cumulative_seconds[starts] - (seconds_before + seconds_after)
    return seconds.round(6)


def _compute_hit_changes(
    detections: _Detections, relevant: np.ndarray, truth: Intervals, gtc_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each change in the number of true positives: the detection whose appearance causes it, and its size.

    `relevant` indexes the detections that pass the detection tolerance criterion.
    """
    onsets, offsets = detections.onsets[relevant], detections.offsets[relevant]
    starts, stops = _find_overlapping_events(onsets, offsets, detections.clips[relevant], truth)
    required_seconds = (gtc_threshold * (truth.offsets - truth.onsets)).round(6)
    causes = np.r_[relevant, detections.parents[relevant]]
    order = np.argsort(-detections.levels[causes])
    order = order[causes[order] != NO_PARENT]
    hits = _count_hit_changes(order, onsets, offsets, starts, stops, truth, required_seconds)
    changed = np.flatnonzero(hits)
    return causes[changed], hits[changed]


@compiled
def _count_hit_changes(
    order: np.ndarray,
    onsets: np.ndarray,
    offsets: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    truth: Intervals,
    required_seconds: np.ndarray,
) -> np.ndarray:
    """Return the change in true positives (2 * detections,) as each detection appears, then as each vanishes.

    `order` indexes that result, and gives the order in which the changes are applied.
    """
    covered, hits = np.zeros(len(truth.onsets)), np.zeros(2 * len(onsets))
    for change in order:
        detection = change % len(onsets)
        sign = 1 if change < len(onsets) else -1
        for event in range(starts[detection], stops[detection]):
            overlap = min(offsets[detection], truth.offsets[event]) - max(onsets[detection], truth.onsets[event])
            hits[change] -= round(covered[event], 6) >= required_seconds[event]
            covered[event] += sign * overlap
            hits[change] += round(covered[event], 6) >= required_seconds[event]
    return hits
