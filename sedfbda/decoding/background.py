"""The guarantee that every decoder gives: no event is mostly background."""

import numpy as np

from sedfbda.decoding.tracks import Intervals, Track

BACKGROUND_RATIO = 0.5  # a score under this fraction of the threshold is background
MAX_BACKGROUND_FRACTION = 0.5  # of an event's duration


def remove_background(track: Track, events: Intervals, threshold: float) -> Intervals:
    """Replace each event that is mostly background with its runs of frames above `threshold`, if it has any."""
    is_background = track.with_values((track.values < BACKGROUND_RATIO * threshold).astype(float))
    is_invalid = is_background.summarise(events)[1] > MAX_BACKGROUND_FRACTION + 1e-9
    if not is_invalid.any():
        return events
    runs, event_clips = track.above(threshold), events.clips
    rows = [np.stack([event_clips, events.onsets, events.offsets], 1)[~is_invalid]]
    for index in np.flatnonzero(is_invalid):
        clip, onset, offset = event_clips[index], events.onsets[index], events.offsets[index]
        in_clip = slice(runs.bounds[clip], runs.bounds[clip + 1])
        onsets, offsets = runs.onsets[in_clip].clip(onset, offset), runs.offsets[in_clip].clip(onset, offset)
        rows.append(np.stack([np.full(len(onsets), clip), onsets, offsets], 1)[offsets > onsets])
    clips, onsets, offsets = np.unique(np.concatenate(rows), axis=0).T.copy()
    return Intervals(onsets, offsets, np.searchsorted(clips, np.arange(len(events.bounds))))
