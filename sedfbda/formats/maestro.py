"""MAESTRO Real as DCASE 2024 has it: its classes, and the names of the clips that its recordings are cut into."""

import re

from sedfbda.audio import clip_id
from sedfbda.formats.label_set import Labels

RANKED_CLASSES = {
    *("birds_singing", "brakes_squeaking", "car", "children voices", "cutlery and dishes", "footsteps"),
    *("large_vehicle", "metro approaching", "metro leaving", "people talking", "wind_blowing"),
}
IN_DESED = {
    "announcement": "Speech",
    "children voices": "Speech",
    "people talking": "Speech",
    "cutlery and dishes": "Dishes",
}


def add_shared_classes(labels: Labels) -> None:
    """Label DESED's wider classes too. Every label becomes a class, even if it is never likely."""
    for events in (*labels.events.values(), *labels.soft.values()):
        events += [event._replace(label=IN_DESED[event.label]) for event in events if event.label in IN_DESED]
    labels.merge()
    for label in sorted({event.label for events in labels.events.values() for event in events} | labels.soft_labels):
        if label:
            labels.first_seen.setdefault(label, "MAESTRO's labels")


def place_in_recording(name: str) -> tuple[str, int]:
    """A clip's recording and the second that it starts at. A name without times is a whole recording's."""
    found = re.fullmatch(r"(.+)-(\d{4})00-\d{6}", clip_id(name))
    return (found[1], int(found[2])) if found else (name, 0)
