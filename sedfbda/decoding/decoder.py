"""A decoder: one method with settings for each class, and its YAML file."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import yaml

from sedfbda.decoding.background import remove_background
from sedfbda.decoding.exclusive import one_at_a_time
from sedfbda.decoding.median import Median
from sedfbda.decoding.method import Method
from sedfbda.decoding.tracks import Track
from sedfbda.discovery import implementations
from sedfbda.errors import InputError, first_few
from sedfbda.events import Event, EventsByClip, FrameScores, ScoresByClip
from sedfbda.files import PathLike, read_yaml, write_text

# Those with fewer settings come first, and so win a tie in tuning.
_BY_SIMPLICITY = sorted(implementations(Method, "sedfbda.decoding"), key=lambda method: len(fields(method)))
METHODS: dict[str, type[Method]] = {method.name: method for method in _BY_SIMPLICITY}
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Decoder:
    """Turns frame scores into events. If it is `exclusive`, no two of them overlap."""

    settings: dict[str, Method]
    exclusive: bool = False

    def __post_init__(self) -> None:
        if len(names := sorted({method.name for method in self.settings.values()})) > 1:
            raise InputError(f"All classes in a Decoder's `settings` must use one method, got {first_few(names)}.")

    @classmethod
    def uniform(cls, classes: Sequence[str], method: Method | None = None) -> Decoder:
        """The same settings for every class. By default the paper's median."""
        return cls(dict.fromkeys(classes, method or Median()))

    def with_threshold(self, threshold: float) -> Decoder:
        if not 0 < threshold < 1:
            raise InputError("The threshold must lie between 0 and 1.")
        return replace(
            self, settings={label: replace(one, threshold=threshold) for label, one in self.settings.items()}
        )

    @property
    def method(self) -> type[Method]:
        return type(next(iter(self.settings.values())))

    def __call__(self, scores: ScoresByClip) -> EventsByClip:
        """Every clip's events, in order of onset. An event's confidence is its mean score."""
        events: EventsByClip = {name: [] for name in scores}
        for label, track in self._tracks(scores):
            method = self.settings[label]
            found = remove_background(track, method.detect(track), method.threshold)
            rows = np.stack([found.onsets, found.offsets, track.summarise(found)[1]], 1).tolist()
            for name, (first, last) in zip(scores, pairwise(found.bounds.tolist()), strict=True):
                events[name] += [Event(onset, offset, label, mean) for onset, offset, mean in rows[first:last]]
        return {name: one_at_a_time(found) if self.exclusive else sorted(found) for name, found in events.items()}

    def smooth(self, scores: ScoresByClip) -> ScoresByClip:
        """The ranked scores that PSDS sweeps. The HMM has none, and leaves the scores as they are."""
        by_class = {label: self.settings[label].smooth(track).clips() for label, track in self._tracks(scores)}
        smoothed = {}
        for name, staircases in zip(scores, zip(*by_class.values(), strict=True), strict=True):
            times = np.unique(np.concatenate([edges for _, edges in staircases]))
            columns = [values[np.searchsorted(edges, times[:-1], "right") - 1] for values, edges in staircases]
            smoothed[name] = FrameScores(np.stack(columns, 1), times, tuple(by_class))
        return smoothed

    def _tracks(self, scores: ScoresByClip) -> Iterator[tuple[str, Track]]:
        clips = list(scores.values())
        classes = clips[0].classes if clips else ()
        if unknown := [label for label in classes if label not in self.settings]:
            raise InputError(
                f"The decoder has no settings for {first_few(unknown)}. Tune it on scores with these classes."
            )
        return zip(classes, Track.each_of(clips, classes) if clips else (), strict=True)

    def to_dict(self) -> dict[str, Any]:
        settings = {label: asdict(method) for label, method in self.settings.items()}
        exclusive = {"exclusive": True} if self.exclusive else {}
        return {"format_version": FORMAT_VERSION, "method": self.method.name, **exclusive, "classes": settings}

    @classmethod
    def from_dict(cls, content: Any, origin: PathLike = "The decoder") -> Decoder:
        classes = content.get("classes") if isinstance(content, dict) else None
        if not classes or not isinstance(classes, dict) or str(content.get("method")) not in METHODS:
            raise InputError(
                f"{origin} needs a `method` ({first_few(METHODS, 20)}) and `classes`, as `sedfbda tune` writes."
            )
        if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"{origin} has a decoder format that this release does not know. Upgrade sedfbda.")
        method, settings = METHODS[content["method"]], {}
        known = [field.name for field in fields(method)]
        for label, values in classes.items():
            try:
                if unknown := [key for key in values if key not in known]:
                    raise ValueError(f"{first_few(unknown)} is not among the settings {first_few(known)}")
                numbers: Any = {key: value if value is None else float(value) for key, value in values.items()}
                settings[str(label)] = method(**numbers)
            except (AttributeError, TypeError, ValueError) as error:
                raise InputError(f"{origin}, class {label}: {error}. Correct its settings.") from None
        if not isinstance(content.get("exclusive", False), bool):
            raise InputError(f"{origin}: `exclusive` must be true or false.")
        return cls(settings, content.get("exclusive", False))

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, default_flow_style=None, allow_unicode=True)

    def save(self, path: PathLike) -> None:
        write_text(path, self.to_yaml())

    @classmethod
    def load(cls, path: PathLike) -> Decoder:
        return cls.from_dict(read_yaml(path), path)
