"""Where DESED's releases keep each split's audio and labels."""

from pathlib import Path
from typing import NamedTuple

from sedfbda.audio.finding import iterate_recording_names
from sedfbda.errors import InputError

# For each split of DESED, in order of preference: a base folder, the audio in its audio/, the table in its metadata/.
DESED_LAYOUTS = {
    "synthetic": [
        ("", "train/synthetic20/soundscapes", "train/synthetic20/soundscapes.tsv"),
        ("", "train/synthetic20_train/soundscapes", "train/synthetic20_train/soundscapes.tsv"),
        ("", "train/synthetic21_train/soundscapes", "train/synthetic21_train/soundscapes.tsv"),
        ("dcase_synth", "train/synthetic21_train/soundscapes", "train/synthetic21_train/soundscapes.tsv"),
    ],
    "strong": [("", "train/strong_label_real", "train/audioset_strong.tsv")],
    "weak": [("", "train/weak", "train/weak.tsv")],
    "unlabeled": [("", "train/unlabel_in_domain", "train/unlabel_in_domain.tsv")],
    "validation": [
        ("", "validation/validation", "validation/validation.tsv"),
        ("", "validation", "validation/validation.tsv"),
    ],
    "test": [("", "eval/public", "eval/public.tsv")],
    # MAESTRO Real, as DCASE 2024 cuts it and puts it beside DESED.
    "maestro": [("", "maestro_real_train", "maestro_real_train.tsv")],
    "maestro_validation": [("", "maestro_real_validation", "maestro_real_validation.tsv")],
}


class DESEDSplit(NamedTuple):
    audio: str | None = None
    labels: str | None = None


def is_desed(root: Path) -> bool:
    return any(
        (root / base / "metadata" / table).is_file() or (root / base / "audio" / audio).is_dir()
        for layouts in DESED_LAYOUTS.values()
        for base, audio, table in layouts
    )


def find_desed_split(root: Path, split: str) -> DESEDSplit:
    """The first layout with recordings; failing that the first with a table, whose clips are then all missing."""
    without_audio = None
    for base, audio, table in DESED_LAYOUTS[split]:
        labels = root / base / "metadata" / table
        for folder in (root / base / "audio" / audio, root / base / "audio" / f"{audio}_16k"):
            if any(iterate_recording_names(folder)):
                if not labels.is_file() and split in ("unlabeled", "test"):
                    return DESEDSplit(str(folder)) if split == "unlabeled" else DESEDSplit()
                if not labels.is_file():
                    raise InputError(f"{folder} has recordings, but their table {labels} is missing. Restore it.")
                return DESEDSplit(str(folder), str(labels))
        if labels.is_file():
            without_audio = without_audio or DESEDSplit(str(root / base / "audio" / audio), str(labels))
    return without_audio or DESEDSplit()
