import math

import pytest
from helpers import STRONG_HEADER, beeps, write, write_audio

from sedfbda import InputError
from sedfbda.events import Event
from sedfbda.formats.event_tables import audacity_labels, desed_table, raven_table
from sedfbda.formats.labels import read_durations, read_labels, read_regions
from sedfbda.formats.names import match_clips
from sedfbda.formats.score_tables import read_score_table

EVENTS = [Event(0.5, 1.25, "Dog"), Event(2.0, 1003.125, "Running water")]
TABLES = {
    "desed": (read_labels, desed_table({"a.wav": EVENTS, "b.wav": []}, confidence=False)),
    "weak": (read_labels, "filename\tevent_labels\na\tDog\nb\t\n"),
    "audacity": (read_labels, audacity_labels(EVENTS)),
    "raven": (read_labels, raven_table(EVENTS, (0, 8000))),
    "durations": (read_durations, "filename\tduration\na\t9.5\n"),
    "regions": (read_regions, "filename\tonset\toffset\na\t1.5\t9\n"),
    "scores": (
        lambda path: read_score_table(path).values.tolist(),
        "onset\toffset\tDog\n0\t0.5\t0.25\n0.5\t1\t1e-05\n",
    ),
}


def decimal_commas(text):
    return text.replace(".", ",").replace(",wav", ".wav")


def upper_header(text):
    header, rest = text.split("\n", 1)
    return text if header[0].isdigit() else f"{header.upper()}\n{rest}"


VARIANTS = {
    "commas": lambda text: text.replace("\t", ","),
    "semicolons": lambda text: text.replace("\t", ";"),
    "decimal commas": decimal_commas,
    "both": lambda text: decimal_commas(text).replace("\t", ";"),
    "quoted": lambda text: "\n".join(
        '"' + line.replace("\t", '","') + '"' for line in decimal_commas(text).splitlines()
    ),
    "mark and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "header case": upper_header,
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\t\t\n\n"),
    "title": lambda text: "Label file of the kitchen, May 2024\n\n" + text,
    "spaces": lambda text: text.replace("\t", " \t "),
    "trailing separators": lambda text: text.replace("\n", "\t\t\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("table", TABLES)
def test_a_table_as_people_save_it_gives_the_clean_result(table, variant):
    read, text = TABLES[table]
    clean, saved = (read(write("a.txt", one)) for one in (text, VARIANTS[variant](text)))
    assert getattr(saved, "events", saved) == getattr(clean, "events", clean)
    if table in ("desed", "audacity", "raven"):
        assert next(iter(clean.events.values())) == EVENTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename,onset,offset,event_label\na.wav,1,5,2,5,Dog\n", "line 2: there are more cells"),
        ("1,5,2,5,Dog\n", "line 1: there are more cells"),
        (STRONG_HEADER + "a\t1.5\t2.5\tDog\na\t3.5\t1,200\tDog\n", "line 3: 1,200 may hold a decimal or a thousands"),
        (STRONG_HEADER + "a\t0:61\t2\tDog\n", "line 2: onset is '0:61'"),
        (STRONG_HEADER + "a\t\t\tDog\n", "line 2: onset is ''"),
        (STRONG_HEADER + "a\t-1\t2\tDog\n", "line 2: the event starts at -1"),
        (STRONG_HEADER + "\t1\t2\tDog\n", "line 2: the filename is empty"),
        (STRONG_HEADER + 'a\t1\t2\t"Dog\na\t3\t4\tCat\n', "line 2: a quotation mark"),
        ("1.o\t2\tDog\n3\t4\tDog\n", "line 1: onset is '1.o'"),
        ("from\tlength\twhat\n1\t2\tDog\n", "line 1: unknown header"),
        ("filename\tonset\tevent_label\na\t1\tDog\n", "no `offset` column"),
        ("Dear diary", "not a table"),
    ],
)
def test_an_ambiguous_or_faulty_table_names_the_cause(text, message):
    with pytest.raises(InputError, match=f"a.txt.*{message}"):
        read_labels(write("a.txt", text))


def test_columns_in_any_order_beside_an_index():
    assert read_labels(write("a.csv", ",event_label,offset,onset,filename\n0,NA,2,1,a.wav\n")).events == {
        "a.wav": [Event(1, 2, "NA")]
    }


@pytest.mark.parametrize("row", ['a,"Dog, Cat,Dog"', "a,Dog,Cat", "a,Dog;Cat"])
def test_weak_tags(row):
    labels = read_labels(write("weak.csv", f"filename,event_labels\n{row}\nb,\n"))
    assert labels.events == {"a": [Event(0, math.inf, "Cat"), Event(0, math.inf, "Dog")], "b": []}


def test_a_point_label_is_kept_and_reported(caplog):
    assert read_labels(write("a.txt", "1\t1\tclick\n")).events == {"a": [Event(1, 1.001, "click")]}
    assert "a point in time" in caplog.text


def test_a_raven_table_of_several_files_uses_their_offsets():
    text = "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tSpecies\n"
    text += "1\t1\t2\ta.wav\t1\tOwl\n2\t63\t65\tb.wav\t3\tOwl\n"
    assert read_labels(write("all.txt", text)).events == {"a.wav": [Event(1, 2, "Owl")], "b.wav": [Event(3, 5, "Owl")]}
    with pytest.raises(InputError, match="File Offset"):
        read_labels(write("all.txt", text.replace("File Offset", "Delta Time")))


def test_a_folder_takes_label_files_and_nothing_else():
    for name in ("x/a.b.WAV", "x/c.wav", "d.wav"):
        write_audio(f"in/{name}", beeps(0.1))
    write("in/x/a.b.txt", audacity_labels(EVENTS))
    write("in/x/c.Table.1.selections.txt", raven_table([], (0, 1)))
    write("in/durations.tsv", "filename\tduration\nd.wav\t1\n")
    write("in/events.tsv", desed_table({"d.wav": EVENTS}))
    write("in/README.txt", "Recorded in May.")
    assert read_labels("in").events == {"x/a.b.WAV": EVENTS, "x/c.wav": []}
    write("in/x/c.txt", "")
    with pytest.raises(InputError, match="both label"):
        read_labels("in")


def test_text_that_a_spreadsheet_would_run_stays_text():
    events = {
        "=1+1.wav": [Event(0, 1, "@SUM(A1)")],
        "-2+3|x.wav": [Event(0, 1, "'=x")],
        "-a_0_10.wav": [Event(0, 1, "a\tb")],
    }
    text = desed_table(events)
    assert "\n'=1+1.wav" in text and "\t'@SUM" in text and "\n'-2+3" in text and "\n-a_0_10.wav" in text
    assert read_labels(write("a.tsv", text)).events == events


def test_names_match_only_where_it_is_certain():
    available = ["north/1.wav", "south/1.wav", "south/2.FLAC", "3.wav", "x.wav", "X.wav"]
    wanted = ["1.wav", "2", "C:\\audio\\3.wav", "east/2.wav", "X.wav"]
    assert match_clips(wanted, available) == {"2": "south/2.FLAC", "C:\\audio\\3.wav": "3.wav", "X.wav": "X.wav"}
