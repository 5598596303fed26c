"""Each annotation tool's files give the events that they describe, or an error that names the cause."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers import STRONG_HEADER, beeps, module, write, write_audio

from sedfbda import InputError
from sedfbda.events import Event
from sedfbda.formats.columns import Columns
from sedfbda.formats.labels import read_labels
from sedfbda.formats.names import match_clips

EVENTS = [Event(0.5, 1.25, "Owl"), Event(2, 2.75, "Mésange")]
EVENT_TABLE = STRONG_HEADER + "a.wav\t0.5\t1.25\tOwl\na.wav\t2\t2.75\tMésange\n"
INTERVALS = [(0, 0.5, ""), (0.5, 1.25, "Owl"), (1.25, 2, ""), (2, 2.75, "Mésange"), (2.75, 3, "")]
REGIONS = [{"start": event.onset, "end": event.offset, "channel": 0, "labels": [event.label]} for event in EVENTS]
UPLOAD_URL = "/data/upload/7/0a1b2c3d-a.wav"
RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tAnnotation"


def format_textgrid(**tiers):
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0 ", "xmax = 3 "]
    lines += ["tiers? <exists> ", f"size = {len(tiers)} ", "item []: "]
    for tier_index, (name, intervals) in enumerate(tiers.items(), start=1):
        lines += [f"item [{tier_index}]:", 'class = "IntervalTier" ', f'name = "{name}" ', "xmin = 0 ", "xmax = 3 "]
        lines.append(f"intervals: size = {len(intervals)} ")
        for index, (onset, offset, text) in enumerate(intervals, start=1):
            lines += [f"intervals [{index}]:", f"xmin = {onset} ", f"xmax = {offset} ", f'text = "{text}" ']
    return "\n".join(lines)


def format_eaf(time_origin=0):
    slots = [
        f'<TIME_SLOT TIME_SLOT_ID="ts{index}" TIME_VALUE="{time - time_origin}"/>'
        for index, time in enumerate([500, 1250, 2000, 2750], start=1)
    ]
    annotations = [
        f'<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{index}" TIME_SLOT_REF1="ts{2 * index - 1}" '
        f'TIME_SLOT_REF2="ts{2 * index}"><ANNOTATION_VALUE>{event.label}</ANNOTATION_VALUE>'
        "</ALIGNABLE_ANNOTATION></ANNOTATION>"
        for index, event in enumerate(EVENTS, start=1)
    ]
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<ANNOTATION_DOCUMENT VERSION="3.0" '
        'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="EAFv3.0.xsd">\n'
        f'<HEADER><MEDIA_DESCRIPTOR MEDIA_URL="a.wav" MIME_TYPE="audio/x-wav" TIME_ORIGIN="{time_origin}"/></HEADER>\n'
        f"<TIME_ORDER>{''.join(slots)}</TIME_ORDER>\n"
        f'<TIER LINGUISTIC_TYPE_REF="default-lt" TIER_ID="calls">{"".join(annotations)}</TIER>\n</ANNOTATION_DOCUMENT>'
    )


def format_csv(*rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def build_task(url, *submissions):
    annotations = [{"result": [{"value": region} for region in regions]} for regions in submissions]
    return {"data": {"audio": url}, "annotations": annotations}


def format_batdetect2(**fields):
    calls = [{"start_time": event.onset, "end_time": event.offset, "class": event.label} for event in EVENTS]
    return json.dumps({"id": "a.wav", "annotated": True, "time_exp": 1, "duration": 3, "annotation": calls} | fields)


FILES = {
    "long.TextGrid": format_textgrid(calls=INTERVALS, notes=[(0, 3, "windy")]),
    "exponent.TextGrid": format_textgrid(calls=[(0, "5e-01", ""), ("5e-01", 1.25, "Owl"), *INTERVALS[2:]]),
    "short.textgrid": 'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n3\n<exists>\n1\n'
    '"IntervalTier"\n"calls"\n0\n3\n2\n0.5\n1.25\n"Owl"\n2\n2.75\n"Mésange"',
    "elan.eaf": format_eaf(),
    "elan_time_origin.eaf": format_eaf(time_origin=200),
    "elan_seconds.txt": "calls\t\t0.5\t1.25\t0.75\tOwl\ncalls\t\t2.0\t2.75\t0.75\tMésange\n",
    "elan_two_formats.txt": "owls\tAnn\t00:00:00.500\t500\t00:00:01.250\t1250\tOwl\n"
    "tits\t\t00:00:02.000\t2000\t00:00:02.750\t2750\tMésange\n",
    "elan_tier_columns.txt": "Begin Time - msec\tBegin Time - ss.msec\tEnd Time - msec\tEnd Time - ss.msec\t"
    "owls\ttits\n500\t0.5\t1250\t1.25\tOwl\t\n2000\t2.0\t2750\t2.75\t\tMésange\n",
    "sonic_visualiser.txt": "0.500000000\t20\t0.750000000\tOwl\n2.000000000\t20\t0.750000000\tMésange\n",
    "sonic_visualiser_header.csv": "TIME,VALUE,DURATION,LABEL\n0.5,0,0.75,Owl\n2,1,0.75,Mésange\n",
    "sonic_visualiser.svl": '<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE sonic-visualiser>\n<sv><data>\n'
    '<model id="1" sampleRate="8000" dataset="0"/><dataset id="0">\n'
    '<point frame="4000" value="1" duration="6000" label="Owl"/>\n'
    '<point frame="16000" value="1" duration="6000" label="Mésange"/></dataset></data></sv>',
    "label_studio.json": json.dumps([build_task(UPLOAD_URL, REGIONS)]),
    "label_studio_min.json": json.dumps(
        [{"audio": "/data/local-files/?d=site/a.wav", "label": REGIONS, "annotator": 1, "annotation_id": 1}]
    ),
    "label_studio.csv": format_csv(["annotation_id", "audio", "label"], [1, UPLOAD_URL, json.dumps(REGIONS)]),
    "batdetect2.json": format_batdetect2(),
    "kaleidoscope.csv": "INDIR,FOLDER,IN FILE,CHANNEL,OFFSET,DURATION,AUTO ID*,MANUAL ID\n"
    "D:\\in,,a.wav,0,0.5,0.75,Wren,Owl\nD:\\in,,a.wav,0,1.5,0.25,Owl,Noise\nD:\\in,,a.wav,0,2,0.75,NoID,Mésange\n",
    "few_shot.csv": "Audiofilename,Starttime,Endtime,Owl,Mésange\na.wav,0.5,1.25,POS,NEG\na.wav,2,2.75,NEG,POS\n",
}


def write_sidecar(sample_name, stem="in/a"):
    write_audio(f"{stem}.wav", beeps(3))
    return write(stem + Path(sample_name).suffix, FILES[sample_name])


@pytest.mark.parametrize("sample_name", FILES)
def test_file_gives_its_events_as_sidecar_and_as_reference(sample_name, evaluated):
    path = write_sidecar(sample_name)
    assert read_labels("in").events == {"a.wav": EVENTS}
    assert evaluated(path, write("events.tsv", EVENT_TABLE))["event_f1"] == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("sample_name", [name for name in FILES if not name.endswith(".eaf")])
def test_encoding_line_ends_and_blank_lines_have_no_effect(sample_name, encoding):
    path = Path("a" + Path(sample_name).suffix)
    path.write_bytes(("\n" + FILES[sample_name]).replace("\n", "\r\n\r\n").encode(encoding))
    assert list(read_labels(path).events.values()) == [EVENTS]


@pytest.mark.parametrize("sample_name", [name for name in FILES if name.endswith(".txt")])
def test_semicolons_decimal_commas_and_title_have_no_effect(sample_name):
    text = "Dawn survey\n\n" + FILES[sample_name].replace("\t", ";").replace(".", ",")
    assert read_labels(write("a.csv", text)).events == {"a": EVENTS}


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("a.TextGrid", FILES["long.TextGrid"][:-200], "not a valid TextGrid"),
        ("a.TextGrid", format_textgrid(calls=[(-1, 3, "Owl")]), "calls item 1: the event starts at -1"),
        ("a.TextGrid", "ooBinaryFile\bTextGrid", "binary TextGrid"),
        ("a.eaf", format_eaf()[:-30], "not a valid ELAN"),
        ("a.svl", "<sv/>", "no model element"),
        ("a.json", '{"gain": 3}', "neither a Label Studio export"),
        ("a.json", format_batdetect2(annotation=[{"start_time": 1}]), "end_time"),
        ("a.json", json.dumps([build_task("a.wav", REGIONS, REGIONS[:1])]), "conflicting annotations of a.wav"),
        ("a.txt", "calls\t\t500\t1250\t750\tOwl\n", "seconds or milliseconds"),
        ("a.txt", "1\t0.5\t1.25\tOwl\n2\t2\t2.75\tOwl\n", "three numeric columns are ambiguous"),
        ("a.txt", "0.5\t1.25\t0.9\tOwl\n2\t2.75\t0.8\tOwl\n", "three numeric columns are ambiguous"),
        ("a.csv", FILES["few_shot.csv"].replace("NEG,POS", "NEG,POSS"), "line 3: `Mésange` must be POS, NEG or UNK"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected(filename, text, message):
    with pytest.raises(InputError, match=f"{filename}.*{message}"):
        read_labels(write(filename, text))


def test_sonic_visualiser_regions_without_labels_are_unlabeled_time():
    labels = read_labels(write("a.txt", "0.5\t20\t0.75\t\n2\t20\t1\t\n"))
    assert (labels.events, labels.unnamed) == ({"a": []}, {"a": [(0.5, 1.25), (2, 3)]})


def test_state_column_beside_a_label_column_is_not_a_class():
    assert list(read_labels(write("a.csv", "start,end,species,checked\n1,2,Owl,POS\n")).first_seen) == ["Owl"]


def test_only_file_of_a_directory_without_recordings_is_read():
    write("exports/project.csv", FILES["label_studio.csv"])
    assert read_labels("exports").events == {"a.wav": EVENTS}


def test_label_column_selects_one_tier():
    path = write("a.TextGrid", format_textgrid(species=INTERVALS, quality=[(0, 3, "good")]))
    assert set(read_labels(path).first_seen) == {"Owl", "Mésange", "good"}
    assert read_labels(path, Columns(label="species")).events == {"a": EVENTS}


def test_label_studio_task_without_submission_is_unlabeled():
    cancelled_task = build_task("d.wav", REGIONS)
    cancelled_task["annotations"][0]["was_cancelled"] = True
    tasks = [build_task("a.wav", REGIONS), build_task("b.wav", []), build_task("c.wav"), cancelled_task]
    assert read_labels(write("export.json", json.dumps(tasks))).events == {"a.wav": EVENTS, "b.wav": []}


def test_kaleidoscope_offset_is_the_onset(evaluated):
    header = "INDIR,FOLDER,IN FILE,OFFSET,DURATION,scientific_name,common_name,confidence\n"
    write("detections.csv", header + "in,site,a.wav,0.5,0.75,S a,Owl,0.2\nin,site,a.wav,2,0.75,P m,Mésange,0.9\n")
    assert evaluated(write("reference.tsv", EVENT_TABLE), "detections.csv")["event_f1"] == 1


def test_kaleidoscope_row_without_manual_id_is_unlabeled_time():
    path = write("id.csv", FILES["kaleidoscope.csv"].replace("Wren,Owl", "Wren,"))
    labels = read_labels(path)
    assert (labels.events, labels.unnamed) == ({"a.wav": EVENTS[1:]}, {"a.wav": [(0.5, 1.25)]})
    assert read_labels(path, are_detections=True).events["a.wav"][0].label == "Wren"


def test_few_shot_unknown_interval_is_not_scored(evaluated):
    write("reference.csv", "Audiofilename,Starttime,Endtime,Q\na.wav,1,2,POS\na.wav,5,6,UNK\n")
    write("submission.csv", "Audiofilename,Starttime,Endtime\na.wav,1,2\na.wav,5,6\n")
    assert list(read_labels("reference.csv").first_seen) == ["Q"]
    assert evaluated("reference.csv", "submission.csv")["event_f1"] == 1


def test_batdetect2_time_expansion_must_match_the_recording():
    labels = read_labels(write("a.json", format_batdetect2(time_exp=10)))
    assert not labels.mistimed_clips({"a.wav": 3})
    with pytest.raises(InputError, match="real duration of 3 s, but it is read as 30 s"):
        labels.mistimed_clips({"a.wav": 30})


def test_textgrids_take_precedence_over_directory_names():
    write_sidecar("long.TextGrid", "in/day1/a")
    write_sidecar("long.TextGrid", "in/day2/b")
    assert module("in").classes == ["Mésange", "Owl"]


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("day1/a.xml", "<calls/>"),
        ("day1/a.wav.json", '{"calls": []}'),
        ("day1/a.txt", "Owl"),
        ("export.json", FILES["label_studio.json"]),
        ("everything.txt", EVENT_TABLE),
    ],
)
def test_possible_label_file_prevents_directory_names_as_classes(filename, text):
    write_audio("in/day1/a.wav", beeps(1))
    write_audio("in/day2/b.wav", beeps(1))
    write("in/README.txt", "Recorded in May.")
    write("in/day1/a.png", "")
    assert module("in").classes == ["day1", "day2"]
    write(f"in/{filename}", text)
    with pytest.raises(InputError, match=f"folders' names or in/{filename}"):
        assert module("in").classes


@pytest.mark.parametrize("has_end_file", [True, False])
def test_raven_selection_is_split_at_file_boundaries(has_end_file):
    rows = [
        f"{RAVEN_HEADER}\tBegin File\tFile Offset (s)\tEnd File",
        "1\tS\t1\t2\t7\tOwl\ta.wav\t2\tc.wav",
        "2\tS\t1\t4\t5\tWren\tb.wav\t1\tb.wav",
        "3\tS\t1\t8\t9\tWren\tc.wav\t2\tc.wav",
    ]
    text = "\n".join(row if has_end_file else row.rpartition("\t")[0] for row in rows)
    assert read_labels(write("all.txt", text)).events == {
        "a.wav": [Event(2, 3, "Owl")],
        "b.wav": [Event(0, 3, "Owl"), Event(1, 2, "Wren")],
        "c.wav": [Event(0, 1, "Owl"), Event(2, 3, "Wren")],
    }


def test_raven_selection_into_file_without_rows_uses_the_recording_duration():
    text = f"{RAVEN_HEADER}\tBegin File\tFile Offset (s)\tEnd File\n1\tS\t1\t2\t4\tOwl\ta.wav\t2\tb.wav\n"
    path = write("in/a.Table.1.selections.txt", text)
    with pytest.raises(InputError, match=r"line 2: the selection continues past the end of a\.wav"):
        read_labels(path)
    write_audio("in/a.wav", beeps(3))
    write_audio("in/b.wav", beeps(3))
    assert read_labels("in").events == {"a.wav": [Event(2, 3, "Owl")], "b.wav": [Event(0, 1, "Owl")]}


def test_raven_selections_of_other_channels_are_excluded(evaluated):
    write_audio("in/a.wav", beeps(3))
    rows = ["1\tS\t1\t0\t1\tOwl", "2\tS\t2\t1\t2\tWren", "3\tS\t1\t2\t3\tHum", "3\tS\t2\t2\t3\tHum"]
    write("in/a.Table.1.selections.txt", "\n".join([RAVEN_HEADER, *rows]))
    assert module("in").classes == ["Hum", "Owl", "Wren"]
    assert module("in", channel=1).classes == ["Hum", "Owl"]
    write("events.tsv", STRONG_HEADER + "a.wav\t1\t2\tWren\na.wav\t2\t3\tHum\n")
    assert evaluated("in", "events.tsv", "--channel", 2)["event_f1"] == 1


@pytest.mark.parametrize("path", ["/old/in/north/a.wav", "D:\\in\\north\\a.wav"])
def test_raven_begin_path_distinguishes_recordings_with_one_name(path, evaluated):
    write_audio("in/a.wav", beeps(3))
    write_audio("in/north/a.wav", beeps(3))
    text = f"{RAVEN_HEADER}\tBegin File\tBegin Path\tFile Offset (s)\n1\tS\t1\t4\t5\tOwl\ta.wav\t{path}\t1\n"
    table_path = write("in/all.selections.txt", text)
    assert read_labels("in").events == {"north/a.wav": [Event(1, 2, "Owl")]}
    write("events.tsv", STRONG_HEADER + "a.wav\t\t\t\nnorth/a.wav\t1\t2\tOwl\n")
    assert evaluated("events.tsv", table_path)["event_f1"] == 1
    assert evaluated(table_path, "events.tsv")["event_f1"] == 1


def test_longest_path_is_matched_first():
    expected = {"a.wav": "/in/a.wav", "north/a.wav": "/in/north/a.wav"}
    assert match_clips(expected, expected.values()) == expected
