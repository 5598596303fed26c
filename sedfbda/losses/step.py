"""One training step, as a loss sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sedfbda.batch import ONE_DOMAIN, Batch, having, joined, source_stream, stream_rows
from sedfbda.errors import InputError
from sedfbda.losses.mean_teacher import frame_losses, tag_loss
from sedfbda.models import Predictions, SEDNetwork


def of_known_classes(predictions: Predictions, batch: Batch) -> Predictions:
    """A class that a clip's data set does not label scores zero, as its label does, and so is in no loss."""
    return predictions.only(joined(batch, "known")) if having(batch, "known") else predictions


@dataclass
class Step:
    """A batch and what the student made of it. Labels are (rows, frames, classes).

    Args:
        batch: The streams, augmented.
        student: The network that is being trained.
        predictions: Its predictions for all the streams, end to end.
        pseudo_labels: In stage 2, those of each stream without times.
        teacher: In stage 2, the teacher's predictions for those streams, if there is a teacher.
        progress: The share of the stage that is done.
        self_training_weights: For those streams. A term that labels frames itself lowers theirs.
        logged: Further scalars to log, by name. A term may add to it.
        superposed: By stream, boolean (rows,): where the student hears two windows, and the teacher only one.
    """

    batch: Batch
    student: SEDNetwork
    predictions: Predictions
    pseudo_labels: dict[str, Tensor] = field(default_factory=dict)
    teacher: Predictions | None = None
    progress: float = 0.0
    self_training_weights: Tensor | float = 1.0
    logged: dict[str, Tensor | float] = field(default_factory=dict)
    superposed: dict[str, Tensor] = field(default_factory=dict)

    def predictions_for(self, streams: Iterable[str]) -> Predictions:
        rows = stream_rows(self.batch)
        return self.predictions.rows(*(rows[name] for name in streams))

    @property
    def source(self) -> Predictions:
        return self.predictions_for([self._source_stream])

    @property
    def source_labels(self) -> Tensor:
        return self.batch[self._source_stream]["labels"]

    @property
    def source_classes(self) -> Tensor:
        """(classes,): one for each class that the source labels, and else zero."""
        source = self.batch[self._source_stream]
        return source["known"][0] if "known" in source else torch.ones_like(source["labels"][0, 0])

    @property
    def target(self) -> Predictions:
        return self.predictions_for(self._target_streams)

    @property
    def target_labels(self) -> Tensor:
        """Pseudo-labels, or the true ones for real clips with times."""
        labels = {name: stream["labels"] for name, stream in having(self.batch, "labels").items()} | self.pseudo_labels
        return torch.cat([labels[name] for name in self._target_streams])

    def strong_losses(self) -> dict[str, Tensor]:
        """Each head's loss on the streams that have times."""
        timed = having(self.batch, "labels")
        if not timed:
            return {}
        labels = joined(timed, "labels")
        return frame_losses(self.predictions_for(timed), labels, self.student.group_labels(labels))

    def weak_losses(self) -> dict[str, Tensor]:
        """The loss on the streams that have tags."""
        tagged = having(self.batch, "tags")
        if not tagged:
            return {}
        bag = tagged["weak"].get("bag") if "weak" in tagged else None
        return {"weak": tag_loss(self.predictions_for(tagged), joined(tagged, "tags"), bag)}

    @property
    def _source_stream(self) -> str:
        source = source_stream(self.batch)
        if source is None:
            raise InputError(f"The batch has only {' and '.join(self.batch)} clips, but {ONE_DOMAIN}.")
        return source

    @property
    def _target_streams(self) -> list[str]:
        return [name for name in self.batch if name != self._source_stream]
