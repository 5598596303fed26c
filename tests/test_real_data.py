"""Real labels and real systems' outputs, with known right answers."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from sedfbda import InputError
from sedfbda.audio import clip_id
from sedfbda.decoding import Boxes
from sedfbda.events import FrameScores
from sedfbda.formats.columns import Columns
from sedfbda.formats.labels import read_durations, read_labels
from sedfbda.formats.names import youtube_segment
from sedfbda.formats.score_tables import write_score_table
from sedfbda.metrics.errors import operating_point
from sedfbda.metrics.evaluation import evaluate
from sedfbda.metrics.pairing import ReferenceFiles
from sedfbda.metrics.precision import Verdict, tune_for_precision
from sedfbda.metrics.reference import Reference
from sedfbda.metrics.tuning import tune


@pytest.fixture
def metadata(shared):
    return shared / "desed" / "metadata"


def test_deseds_tables(metadata):
    names = "weak", "unlabel_in_domain", "validation", "validation_2020", "public"
    weak, unlabeled, validation, older, public = (read_labels(metadata / f"{name}.tsv") for name in names)
    assert [len(one.events) for one in (weak, unlabeled, validation, public)] == [1578, 14_412, 1168, 692]
    assert [one.kind for one in (weak, unlabeled, validation)] == ["weak", "unlabeled", "strong"]
    assert sum(not events for events in validation.events.values()) == 15
    assert (older.merged, validation.merged, weak.merged) == (12, 0, 3)
    assert older.events == validation.events
    assert len(weak.first_seen) == len(validation.first_seen) == len(public.first_seen) == 10
    assert sum(name.startswith("-") for name in public.events) == 6
    assert len(read_durations(metadata / "public_meta.tsv")) == 699
    assert len(set(map(youtube_segment, unlabeled.events)) & set(map(youtube_segment, public.events)) - {None}) == 1


def check(sedfbda, metadata, system, expected):
    reference = "--reference", metadata / "validation.tsv", "--durations", metadata / "validation_durations.tsv"
    sedfbda("evaluate", *reference, *system, "--output", "out.json")
    result = json.loads(Path("out.json").read_text())
    assert [result[name] for name in ("event_f1", "segment_f1", "psds1", "psds2")[: len(expected)]] == pytest.approx(
        expected, abs=1e-4
    )


def test_the_baselines_events(sedfbda, metadata):
    check(sedfbda, metadata, ["--events", metadata.parent / "systems/baseline_student_events.csv"], [0.39895, 0.6936])


@pytest.mark.parametrize(
    ("system", "expected", "tuned"),
    [
        ("baseline_student", [0.39993, 0.69274, 0.33449, 0.52810], {"event_f1": 0.4736, "psds1": 0.3751}),
        ("fdy_teacher", [0.52424, 0.76704, 0.44224, 0.65325], {"event_f1": 0.5604, "psds1": 0.4857}),
    ],
)
def test_real_scores_and_what_tuning_gains(sedfbda, metadata, system, expected, tuned):
    stored = dict(np.load(metadata.parent / f"systems/{system}.npz"))
    for name, values in zip(stored["filenames"].tolist(), stored["scores"], strict=True):
        clip = FrameScores(values, stored["timestamps"], tuple(stored["classes"].tolist()))
        write_score_table(Path(f"scores/{clip_id(name)}.tsv"), clip)
    check(sedfbda, metadata, ["--scores", "scores"], expected)
    scores, reference = ReferenceFiles(metadata / "validation.tsv", metadata / "validation_durations.tsv").with_scores(
        "scores"
    )
    for objective, least in tuned.items():
        assert (
            evaluate(tune(scores, reference, Boxes, objective).held_out, reference, [objective]).overall[objective]
            > least
        )


def test_raw_score_tables_for_some_of_the_clips(sedfbda, shared):
    systems = shared / "desed" / "systems"
    reference = (
        "--reference",
        systems / "dcase2023_ground_truth.tsv",
        "--durations",
        systems / "dcase2023_durations.tsv",
    )
    assert "20 of 692" in sedfbda("evaluate", *reference, "--scores", systems / "dcase2023_scores").out


@pytest.mark.parametrize(
    ("name", "counts", "first", "reported"),
    [
        ("raven_crlf_powdermill", {"EATO": 6}, (154.388, 154.912), ""),
        ("raven_species_notes", {"GWWA_song": 5}, (1.100, 3.180), ""),
        ("raven_extra_columns", {"WOTH": 4, "EATO": 4, "LOWA": 1}, None, "line 11: no label"),
        ("raven_header_only", {}, None, ""),
        ("raven_two_views_hawaii", {"Iiwi": 5, "Omao": 1}, None, "selection 6 conflicts"),
        ("audacity_freq_spinetail", {"SP": 14, "CRER": 4}, (0.101, 0.368), ""),
        ("audacity_freq_empty_labels", {"BCCH": 27, "WBNU": 17, "GCKI": 4}, None, "no label"),
        ("audacity_decimal_comma", {"music": 1, "speech_male": 1}, (43352.824, 43525.838), ""),
    ],
)
def test_fieldwork_tables(shared, caplog, name, counts, first, reported):
    labels = read_labels(shared / f"fieldwork/tables/{name}.txt", Columns("Species" if "hawaii" in name else None))
    [events] = labels.events.values()
    found = Counter(event.label for event in events)
    assert {label: found[label] for label in counts} == counts
    if name == "audacity_freq_empty_labels":  # two of its 28 BCCH rows overlap, and are one event
        assert (len(events), labels.merged) == (59, 1)
    else:
        assert found == counts
    assert first is None or events[0][:2] == pytest.approx(first, abs=5e-4)
    assert reported in caplog.text if reported else not caplog.text


def test_two_label_columns_need_a_choice(shared):
    with pytest.raises(InputError, match=r"Species, CallType.*--label-column"):
        read_labels(shared / "fieldwork/tables/raven_two_views_hawaii.txt")


def test_the_finch_folder(shared):
    labels = read_labels(shared / "fieldwork/finch/train")
    assert (len(labels.events), sum(map(len, labels.events.values())) + labels.merged) == (45, 2151)
    assert sorted(labels.first_seen) == list("012345678")


@pytest.mark.parametrize("tuned_on", [0, 1])
def test_a_claimed_precision_holds_on_the_other_fold(metadata, tuned_on):
    stored, truth = dict(np.load(metadata.parent / "systems/fdy_teacher.npz")), read_labels(metadata / "validation.tsv")
    classes, folds = tuple(stored["classes"].tolist()), []
    clips = sorted(zip(stored["filenames"].tolist(), stored["scores"], strict=True))
    for own in (clips[tuned_on::2], clips[1 - tuned_on :: 2]):
        scores = {name: FrameScores(values, stored["timestamps"], classes) for name, values in own}
        folds.append((scores, Reference({name: truth.events[name] for name in scores}, dict.fromkeys(scores, 10.0))))
    result = tune_for_precision(*folds[0], [Boxes], 0.9)
    other = operating_point(result.tuning.decoder(folds[1][0]), folds[1][1]).per_class
    claimed = [label for label, verdict in result.verdicts.items() if verdict is Verdict.MET]
    assert claimed and all(other[label]["precision"] >= 0.8 for label in claimed)
