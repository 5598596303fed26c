"""What a run's metrics.json says of the target domain, in words and tables, for the summary, the report and W&B."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

NEARLY_SILENT = 0.02  # of the source's rate of events


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Any]]


def checks_table(metrics: Mapping[str, Any]) -> Table:
    """Each candidate on the target's audio."""
    rows = [
        [name, check["agreement"], sum(check["rates"].values()), check["spread"], check["distance"], check["collapse"]]
        for name, check in metrics["target"]["candidates"].items()
    ]
    return Table(["On the target", "Self-agreement", "Events a minute", "Classes", "Distance", "Collapse"], rows)


def rates_table(metrics: Mapping[str, Any]) -> Table:
    """Each class's events a minute: labelled in the source, and found in the target by the final model."""
    found = metrics["target"]["candidates"][metrics["model"]]["rates"]
    rows = [[label, rate, found[label]] for label, rate in metrics["target"]["source_rates"].items()]
    return Table(["Events a minute", "Labelled in the source", "Found in the target"], rows)


def target_notes(metrics: Mapping[str, Any]) -> Iterator[str]:
    target = metrics["target"]
    if target["distance"].keys() == {"before", "after"}:
        yield (
            "The target's distance from the source was {before:.3f} before adaptation, and {after:.3f} after."
        ).format(**target["distance"])
    if metrics["chosen_on"] != "target":
        return
    final = target["candidates"][metrics["model"]]
    if final["collapse"]:
        yield "Every candidate failed on the target's audio, so the final model is merely the best on the source."
    else:
        yield "The final model was chosen without labels: it is the steadiest when the target's audio is distorted."
    if sum(final["rates"].values()) <= NEARLY_SILENT * sum(target["source_rates"].values()):
        yield "It finds almost nothing in the target. Listen to a few recordings: they are empty, or the model fails."
    if "test" in metrics:
        yield "Validation shows only that the source is not forgotten. The test clips chose nothing."
    else:
        yield (
            "No real score is known for the target. Validation shows only that the source is not forgotten. "
            "To get one, label a few of the target's recordings and run `sedfbda evaluate`."
        )
