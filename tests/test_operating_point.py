"""Kinds of error, tuning for a precision or on one recording, one class at a time, and `detect`'s filters."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import STRONG_HEADER, beeps, metrics_of, random_events, random_system, write, write_audio

from sedfbda import Detector
from sedfbda.decoding import Decoder, Median
from sedfbda.decoding.exclusive import never_overlap, one_at_a_time
from sedfbda.events import Event, FrameScores
from sedfbda.formats.event_tables import desed_table
from sedfbda.formats.labels import read_labels
from sedfbda.formats.score_tables import write_score_table
from sedfbda.metrics.assessment import assess
from sedfbda.metrics.errors import operating_point
from sedfbda.metrics.evaluation import SystemOutput, evaluate
from sedfbda.metrics.precision import Verdict, tune_for_precision
from sedfbda.metrics.reference import Reference


def table(name, *rows):
    return write(name, STRONG_HEADER + "".join("a.wav\t{}\t{}\t{}\n".format(*row) for row in rows))


def test_evaluate_tells_a_wrong_class_from_a_wrong_edge(sedfbda):
    truth = table("truth.tsv", (1, 2, "Dog"), (4, 5, "Dog"), (7, 8, "Dog"), (10, 11, "Dog"), (20, 21, "Cat"))
    found = table("found.tsv", (1, 2, "Dog"), (4.5, 5, "Dog"), (7, 8, "Cat"), (20, 21, "Cat"), (30, 31, "Cat"))
    durations = write("durations.tsv", "filename\tduration\na.wav\t1800\n")
    said = sedfbda("evaluate", "--reference", truth, "--events", found, "--durations", durations, "--output", "e.json")
    result = json.loads(Path("e.json").read_text())
    names = "precision", "recall", "false_alarms_per_hour", "wrong_edges", "wrong_class", "missed"
    assert [result["per_class"]["Dog"][name] for name in names] == [0.5, 0.25, 0, 1, 1, 1]
    assert [result["per_class"]["Cat"][name] for name in names] == pytest.approx([1 / 3, 1, 4, 0, 0, 0])
    assert result["confusions"] == {"Dog": {"Cat": 1}} and "Dog for Cat (1)" in said.out


@pytest.mark.parametrize("seed", range(5))
def test_precision_and_recall_give_the_official_f1_and_each_error_has_one_kind(seed):
    scores, reference = random_system(seed)
    output = SystemOutput.decode(scores, Decoder(dict.fromkeys("abc", Median(length=0.3))))
    official = evaluate(output, reference, ["event_f1"]).to_dict()["per_class"]
    for label, row in operating_point(output.events, reference).per_class.items():
        precision, recall = row["precision"], row["recall"]
        assert 2 * precision * recall / (precision + recall) == pytest.approx(official[label]["event_f1"])
        events = sum(event.label == label for own in reference.events.values() for event in own)
        assert row["wrong_edges"] + row["wrong_class"] + row["missed"] == round(events * (1 - recall))


def test_a_run_gives_its_operating_point(best_run):
    assert {"precision", "recall", "false_alarms_per_hour", "confusions"} <= metrics_of(best_run)["test"].keys()
    assert "False alarms an hour" in (best_run / "report.html").read_text()


def bursts(seed, count):
    """One long recording. `sure` scores its true events higher than its false ones, and `lost` has only false ones."""
    random, values, truth = np.random.default_rng(seed), np.zeros((30 * count, 2)), []
    for number, is_true in enumerate(random.random(count) < 0.5):
        values[30 * number + 5 : 30 * number + 15] = np.clip(random.normal(0.4 + 0.25 * is_true, 0.1), 0.01, 0.99)
        onset = 3 * number + 0.5
        truth += [Event(onset, onset + 1, "sure"), Event(onset + 0.6, onset + 2, "lost")] if is_true else []
    scores = FrameScores(values, (np.arange(len(values) + 1) / 10).round(6), ("sure", "lost"))
    return {"a.wav": scores}, Reference({"a.wav": truth}, {"a.wav": 3.0 * count})


def test_a_precision_that_is_met_holds_on_new_sound():
    result = tune_for_precision(*bursts(0, 400), [Median], 0.97)
    assert result.verdicts == {"sure": Verdict.MET, "lost": Verdict.OUT_OF_REACH}
    scores, reference = bursts(1, 2000)
    new = operating_point(result.tuning.decoder(scores), reference).per_class["sure"]
    assert new["precision"] > 0.94 and new["recall"] > 0.5
    assert tune_for_precision(*bursts(0, 12), [Median], 0.97).verdicts["sure"] is Verdict.UNSURE


def test_tune_works_on_one_recording_and_for_a_precision(sedfbda, refusal):
    scores, reference = bursts(0, 200)
    write_score_table(Path("scores/a.tsv"), scores["a.wav"])
    truth = write("truth.tsv", desed_table(reference.events, confidence=False))
    command = "tune", "--reference", truth, "--scores", "scores", "--method", "median", "--output", "decoder.yaml"
    assert "Cross-validated" in sedfbda(*command).out
    rows = {line.split()[0]: line for line in sedfbda(*command, "--precision", 0.9).out.splitlines() if line}
    assert rows["sure"].endswith("met") and rows["lost"].endswith("out of reach")
    assert "between 0 and 1" in refusal(*command, "--precision", 90)


def test_one_at_a_time_leaves_no_overlap_and_keeps_the_surest_whole():
    random = np.random.default_rng(0)
    for _ in range(50):
        events = [event._replace(confidence=random.random()) for event in random_events(random, "abc", 20)]
        kept = one_at_a_time(events)
        assert all(one.offset <= following.onset for one, following in pairwise(kept))
        assert not events or max(events, key=lambda event: event.confidence) in kept
        assert {one for one in events if sum(one.overlap(other) > 0 for other in events) == 1} <= set(kept)


def test_only_labels_that_avoid_each_other_make_a_decoder_exclusive():
    in_turn = [Event(k, k + 0.8, "ab"[k % 2]) for k in range(40)]
    assert never_overlap([(in_turn, 40)])
    assert not never_overlap([([*in_turn, Event(0, 5, "c")], 40)])
    assert not never_overlap([(in_turn[:4], 40)])  # so few may have missed each other by chance


def test_an_exclusive_decoder_survives_its_file():
    scores = {"a": FrameScores(np.tile([0.9, 0.7], (10, 1)), np.arange(11) / 10, ("a", "b"))}
    settings = dict.fromkeys("ab", Median())
    assert [event.label for event in Decoder(settings)(scores)["a"]] == ["a", "b"]
    stored = Decoder.load(write("decoder.yaml", Decoder(settings, exclusive=True).to_yaml()))
    assert [event.label for event in stored(scores)["a"]] == ["a"]


def test_detect_takes_a_threshold_and_classes(sedfbda, refusal, best_run, corpus):
    def seconds(*options):
        sedfbda("detect", best_run, corpus / "audio/eval/public", "--output", "events.tsv", *options)
        events = [event for own in read_labels("events.tsv").events.values() for event in own]
        return {one.label: sum(e.duration for e in events if e.label == one.label) for one in events}

    assert seconds("--classes", "hum", "Hiss") == {label: seconds()[label] for label in ("Hum", "Hiss")}
    assert sum(seconds("--threshold", 0.05).values()) > sum(seconds("--threshold", 0.95).values())
    assert "Hum" in refusal("detect", best_run, corpus / "audio/eval/public", "--classes", "Humm")
    assert "between 0 and 1" in refusal("detect", best_run, corpus / "audio/eval/public", "--threshold", 50)


def test_a_long_recording_is_drawn_in_pages(sedfbda, best_run):
    write_audio("in/long.wav", beeps(25, [(13, 14)])), write_audio("in/short.wav", beeps(5))
    sedfbda("detect", best_run, "in", "--plot", "pictures")
    window = Detector.load(best_run).networks[0].front_end
    starts = [3 * page * window.window_frames * window.frame_seconds for page in range(3)]
    pages = [f"long.pages/000h00m{start:05.2f}s.png" for start in starts]
    drawn = sorted(path.relative_to("pictures").as_posix() for path in Path("pictures").rglob("*.png"))
    assert drawn == [*pages, "long.png", "short.png"]


@pytest.mark.parametrize(("count", "is_tuned"), [(16, False), (400, True)])
def test_a_run_tunes_its_decoder_only_on_enough_events(count, is_tuned):
    scores, reference = bursts(2, count)
    default, robust = (Decoder.uniform(["sure", "lost"], Median(threshold=level)) for level in (0.9, 0.44))
    kept = assess({"validation": scores}, {"validation": reference}, default, robust, may_tune=True).decoder
    assert (kept != robust) == is_tuned and kept != default
