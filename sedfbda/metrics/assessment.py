"""One model's scores as a run reports them: tuned on validation, and scored only where it was not tuned."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sedfbda.decoding import METHODS, Decoder
from sedfbda.events import ScoresByClip
from sedfbda.metrics.bootstrap import interval, resampled_scores
from sedfbda.metrics.evaluation import Evaluation, SystemOutput, evaluate
from sedfbda.metrics.reference import Reference
from sedfbda.metrics.search import Tuning, can_tune
from sedfbda.metrics.tuning import tune_best, tune_paper_hmm

FEW_EVENTS = 100


@dataclass(frozen=True)
class Assessment:
    """`outputs` and `evaluations` are by split. `table1` has the paper's columns of event F1."""

    decoder: Decoder
    outputs: dict[str, SystemOutput]
    evaluations: dict[str, Evaluation]
    table1: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        splits = {
            split: result.to_dict() | {"f1_interval": interval(resampled_scores(self.outputs[split], result.reference))}
            for split, result in self.evaluations.items()
        }
        return {"decoder": self.decoder.method.name, **splits, "table1": self.table1}


def assess(
    scores: Mapping[str, ScoresByClip],
    references: Mapping[str, Reference],
    default: Decoder,
    robust: Decoder,
    may_tune: bool,
    stored: Decoder | None = None,
) -> Assessment:
    """Keep the decoder with the best cross-validated event F1, `default` included. Test clips choose nothing.

    On few validation events or none, the best is mostly the luckiest, so the `robust` decoder stays unless it is beaten
    by a standard error. It also stays where validation may not tune. A `stored` decoder is kept in every case.
    """

    def output_of(tuning: Tuning, split: str) -> SystemOutput:
        return tuning.held_out if split == "validation" else SystemOutput.decode(scores[split], tuning.decoder)

    tuned_on, reference = scores.get("validation", {}), references.get("validation")
    events = reference.event_count if reference else 0
    has_few_events = events < FEW_EVENTS and (reference is None or reference.timed)
    untuned = replace(robust, exclusive=default.exclusive) if has_few_events else default
    best = Tuning.of_fixed(stored or (untuned if may_tune else robust), tuned_on)
    columns = {"median": Tuning.of_fixed(Decoder.uniform(list(default.settings)), tuned_on)}
    if reference and can_tune(reference):
        if may_tune and stored is None:
            head_start = 0.5 / events**0.5 if has_few_events else 0.0
            best = tune_best(tuned_on, reference, list(METHODS.values()), untuned=untuned, head_start=head_start)
        columns["hmm"] = tune_paper_hmm(tuned_on, reference)
    outputs = {split: output_of(best, split) for split in references}
    table1 = {
        f"{split}_{name}": evaluate(output_of(tuning, split), truth, ["event_f1"]).overall["event_f1"]
        for split, truth in references.items()
        for name, tuning in columns.items()
        if truth.timed
    }
    evaluations = {split: evaluate(outputs[split], truth) for split, truth in references.items()}
    return Assessment(best.decoder, outputs, evaluations, table1)
