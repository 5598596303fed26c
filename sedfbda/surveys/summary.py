"""Counts by site, hour and class, beside the hours recorded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path, PurePosixPath

from sedfbda.audio.filename_timestamps import parse_recorder_name
from sedfbda.surveys.records import Record

HOUR = 3600
COLUMNS = ["site", "hour", "event_label", "events", "seconds", "hours_recorded"]


class Summary:
    """An hour is the recorder's own, in ISO 8601, and is empty for recordings whose start is not known."""

    def __init__(self) -> None:
        self.classes: dict[str, None] = {}
        self.recorded: dict[tuple[str, str], float] = defaultdict(float)  # seconds, by site and hour
        self.events = Counter[tuple[str, str, str]]()  # by site, hour and class
        self.seconds: dict[tuple[str, str, str], float] = defaultdict(float)

    def add(self, name: str, record: Record) -> None:
        """An event counts in the hour of its onset, and its seconds in the hours that they lie in."""
        site, start = _site_of(name, record), record.start_time
        self.classes |= dict.fromkeys(record.classes)
        for hour, seconds in _by_hour(start, 0, record.duration):
            self.recorded[site, hour] += seconds
        for event in record.events:
            for number, (hour, seconds) in enumerate(_by_hour(start, event.onset, event.offset)):
                self.events[site, hour, event.label] += number == 0
                self.seconds[site, hour, event.label] += seconds

    def rows(self) -> Iterator[Sequence[object]]:
        """Every class has a row for every hour with a recording, and no other hour has one."""
        yield COLUMNS
        for (site, hour), recorded in sorted(self.recorded.items()):
            for label in self.classes:
                seconds = self.seconds.get((site, hour, label), 0)
                yield site, hour, label, self.events[site, hour, label], round(seconds, 3), round(recorded / HOUR, 6)

    def rates(self) -> dict[str, dict[datetime, float]]:
        """By class and hour on the clock: the events in an hour of recording, over all sites."""
        recorded, events = defaultdict[str, float](float), Counter[tuple[str, str]]()
        for (_, hour), seconds in self.recorded.items():
            recorded[hour[:16]] += seconds  # without the zone
        for (_, hour, label), count in self.events.items():
            events[hour[:16], label] += count
        hours = {hour: datetime.fromisoformat(hour) for hour, seconds in recorded.items() if hour and seconds}
        return {
            label: {time: HOUR * events[hour, label] / recorded[hour] for hour, time in hours.items()}
            for label in self.classes
        }


def _site_of(name: str, record: Record) -> str:
    """Its folder within the survey. At the top, the recorder in its name, or else the folder that it lies in."""
    folder = PurePosixPath(name).parent
    return str(folder) if folder.name else parse_recorder_name(name) or Path(record.path).parent.name


def _by_hour(start: datetime | None, onset: float, offset: float) -> Iterator[tuple[str, float]]:
    """The hours that a span of a recording touches, with its seconds in each."""
    if start is None:
        yield "", offset - onset
        return
    first_hour = start.replace(minute=0, second=0, microsecond=0)
    onset, offset = (round((start - first_hour).total_seconds() + time, 6) for time in (onset, offset))
    while True:
        number = int(onset // HOUR)
        end = min(offset, (number + 1) * HOUR)
        yield (first_hour + timedelta(hours=number)).isoformat(timespec="minutes"), end - onset
        if (onset := end) >= offset:
            return
