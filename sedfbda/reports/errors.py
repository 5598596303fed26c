"""An evaluation's operating point as a table and in words, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from sedfbda.errors import first_few
from sedfbda.metrics.errors import OPERATING_NAMES
from sedfbda.reports.target import Table

DECIMALS = {"precision": 3, "recall": 3, "false_alarms_per_hour": 1}
MOST_CONFUSIONS = 8


def errors_table(scores: Mapping[str, Any]) -> Table:
    """From an `Evaluation.to_dict()`."""
    names = [name for name in OPERATING_NAMES if name in scores]
    rows = [*scores["per_class"].items(), ("All", scores)]
    cells = [[label, *(f"{row[name]:.{DECIMALS.get(name, 0)}f}" for name in names)] for label, row in rows]
    return Table(["Class", *(OPERATING_NAMES[name] for name in names)], cells)


def confusion_notes(confusions: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    pairs = [(events, true, detected) for true, row in confusions.items() for detected, events in row.items()]
    if pairs:
        pairs.sort(key=lambda pair: -pair[0])
        cases = (f"{true} for {detected} ({events})" for events, true, detected in pairs)
        yield f"Events taken for another class: {first_few(cases, MOST_CONFUSIONS)}."
