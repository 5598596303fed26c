"""Scores as tables for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from tabulate import tabulate

from sedfbda.errors import first_few
from sedfbda.metrics.errors import OPERATING_NAMES
from sedfbda.metrics.evaluation import METRIC_NAMES, Evaluation
from sedfbda.metrics.precision import PrecisionTuning
from sedfbda.metrics.reference import MIN_VALIDATION_EVENT_COUNT, Reference, with_caveat
from sedfbda.reports.errors import confusion_notes, errors_table
from sedfbda.reports.target import checks_table, rates_table, target_notes


def describe_missing_score(event_count: int) -> str:
    return (
        f"There are too few events for validation ({event_count}, minimum {MIN_VALIDATION_EVENT_COUNT}), so no "
        "validation score is known. `sedfbda suggest` selects what to label next."
    )


def describe_validation(metrics: Mapping[str, Any]) -> Iterator[str]:
    """Yield the limits of a run's validation and of its decoder's tuning, from its metrics.json."""
    if "validation_note" in metrics:
        yield metrics["validation_note"]
    elif "validation" not in metrics:  # an older metrics.json has no note
        yield describe_missing_score(0)
    if metrics.get("keeps_start_decoder"):
        yield "The starting model won and keeps its stored decoder, so its detections are unchanged."
    elif metrics.get("chosen_on") == "target":
        yield "The decoder is not tuned: that needs validation recordings from the target."
    elif "validation" not in metrics:
        yield "The final model is the last student, and its decoder is not tuned."
    elif "validation_hmm" not in metrics["table1"]:
        yield "The decoder is not tuned: that needs two validation recordings with times, or stretches with events."


def evaluation_text(result: Evaluation) -> str:
    metrics, coverage = list(result.overall), result.reference.coverage()
    rows = [
        [label, *(f"{result.per_class[name][label]:.4f}" for name in metrics)] for label in result.reference.classes
    ]
    overall = with_caveat("Overall", result.reference.caveat)
    rows.append([overall, *(f"{result.overall[name]:.4f}" for name in metrics)])
    errors = errors_table(result.to_dict())
    lines = [
        tabulate(rows, ["Class", *(METRIC_NAMES[name] for name in metrics)], disable_numparse=True),
        "",
        tabulate(errors.rows, errors.headers, disable_numparse=True),
        *confusion_notes(result.operating_point.confusions_by_class()),
        f"\nScored {coverage['scored']} of {coverage['listed']} clips.",
    ]
    if result.f1_of_all_listed is not None:
        lines.append(f"With the other clips' events counted as missed, the F1 is {result.f1_of_all_listed:.4f}.")
    if result.unscored_classes:
        lines.append(f"Left out of the means, for lack of reference events: {first_few(result.unscored_classes, 20)}.")
    return "\n".join(lines)


def precision_text(result: PrecisionTuning, target: float, reference: Reference) -> str:
    rows = []
    for label, verdict in result.verdicts.items():
        matches, found, events = result.counts[label]
        threshold = getattr(result.tuning.decoder.settings.get(label), "threshold", None)
        rows.append([label, matches / found if found else None, matches / events, found, threshold, verdict])
    heading = with_caveat(f"{result.tuning.decoder.method.name} decoder, cross-validated", reference.caveat)
    headers = [heading, "Precision", "Recall", "Detections", "Threshold", f"A precision of {target:g}"]
    return (
        f"{tabulate(rows, headers, floatfmt='.3f', missingval='-', disable_numparse=[0])}\n\n"
        "Where it is met, expect it within 0.1 on new clips. The other classes have their surest settings."
    )


def comparison_cells(summary: Mapping[str, Any], number: str, scale: float = 1) -> tuple[str, str]:
    """A `bootstrap.summarise` as its mean with the deviation over seeds, and its difference with the interval."""
    mean = f"{scale * summary['mean']:{number}}"
    if summary["deviation"] is not None:
        mean += f" ± {scale * summary['deviation']:{number}}"
    if "difference" not in summary:
        return mean, ""
    difference = f"{scale * summary['difference']:+{number}}"
    if summary["difference_interval"] is None:
        return mean, difference
    low, high = (f"{scale * value:+{number}}" for value in summary["difference_interval"])
    return mean, f"{difference} ({low} to {high})"


def run_summary(metrics: Mapping[str, Any]) -> str:
    """A run's metrics.json: how the candidates ranked, the final model's scores, and what they leave out."""
    splits = {split: metrics[split] for split in ("validation", "test", "maestro_validation") if split in metrics}
    tables = [_candidates_table(metrics)] if metrics["candidates"] else []
    tables += [_final_table(splits, metrics["decoder"])] if splits else []
    if metrics.get("chosen_on") == "target":
        on_target = checks_table(metrics), rates_table(metrics)
        tables += [tabulate(table.rows, table.headers, floatfmt=".2f", disable_numparse=[0]) for table in on_target]
    notes = [*_notes(metrics, splits), *(target_notes(metrics) if "target" in metrics else ())]
    return "\n".join([*(f"{table}\n" for table in tables), *notes])


def _candidates_table(metrics: Mapping[str, Any]) -> str:
    heading = with_caveat(
        f"Validation {METRIC_NAMES[metrics['chosen_by']]}, untuned", metrics["validation"].get("caveat")
    )
    rows = [
        [name, score, "<- final model" if name == metrics["model"] else ""]
        for name, score in metrics["candidates"].items()
    ]
    return tabulate(rows, ["Model", heading, ""], floatfmt=".3f")


def _final_table(splits: Mapping[str, Any], decoder: str) -> str:
    known = METRIC_NAMES | {name: OPERATING_NAMES[name] for name in ("precision", "recall")}
    names = {name: title for name, title in known.items() if any(name in scores for scores in splits.values())}
    rows = []
    for split, scores in splits.items():
        clips = "{scored} of {listed}".format(**scores["coverage"])
        rows.append([with_caveat(split, scores.get("caveat")), *(scores.get(name) for name in names), clips])
    headers = [f"Final model, {decoder} decoder", *names.values(), "Clips"]
    return tabulate(rows, headers, floatfmt=".3f")


def _notes(metrics: Mapping[str, Any], splits: Mapping[str, Any]) -> Iterator[str]:
    for split, scores in splits.items():
        if unscored := scores["classes_without_reference"]:
            yield f"Not scored on {split}, for lack of reference events: {first_few(unscored)}."
        if "f1_of_all_listed" in scores:
            f1 = scores["f1_of_all_listed"]
            yield f"With the missing {split} clips' events counted as missed, the F1 is {f1:.3f}."
    if "dcase2024" in metrics:
        yield (
            "DCASE 2024's ranking, on validation: PSDS1 {psds1:.3f} + mpAUC {mpauc:.3f} = {ranking:.3f}. "
            "The intersection F1 is {intersection_f1:.3f}.".format(**metrics["dcase2024"])
        )
    yield from describe_validation(metrics)
