"""`sedfbda listen`, on files, pipes, a loopback server and a stand-in for PortAudio."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import COMMAND, beeps, encode, write, write_audio

from sedfbda import Detector
from sedfbda.listening.feed import Feed, Gap, with_lost_time
from sedfbda.listening.listener import Listener
from sedfbda.models import load_model, save_model

SPANS = [(1, 2), (5, 6)]


@pytest.fixture
def listen(best_run):
    save_model("model.safetensors", load_model(best_run)[0])
    return "listen", "model.safetensors", "--classes=Beep", "--latency=1"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def ended(text):
    return np.array([(line["onset"], line["offset"]) for line in lines(text) if line["offset"] is not None])


def wav_header(size):
    form = struct.pack("<IHHIIHH", 16, 1, 1, 16_000, 32_000, 2, 16)
    return (
        b"RIFF" + struct.pack("<I", min(size + 36, 2**32 - 1)) + b"WAVEfmt " + form + b"data" + struct.pack("<I", size)
    )


def pcm(samples):
    return (samples * 2**15).astype("<i2").tobytes()


def piped(content):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=(content,), daemon=True).start()
    return "pipe"


def test_a_file_gives_each_event_twice_with_its_clock_time(sedfbda, listen):
    said = lines(sedfbda(*listen, write_audio("S1_20240501_060000.wav", beeps(8, SPANS))).out)
    assert [line["offset"] is None for line in said] == [True, False] * 2
    assert list(said[0]) == ["label", "onset", "offset", "confidence", "time"]
    assert said[2]["time"] == f"2024-05-01T06:00:{said[2]['onset']:06.3f}"
    whole = ended(sedfbda(*listen, "S1_20240501_060000.wav", "--latency", "inf").out)
    expected = Detector.load("model.safetensors", classes=["Beep"])("S1_20240501_060000.wav")
    assert whole.tolist() == [list(event[:2]) for event in expected]


@pytest.mark.parametrize("stated", [0, 1000, 2**31, 2**32 - 1])
def test_a_piped_wav_is_heard_whole_whatever_its_header_says(sedfbda, listen, stated):
    content = pcm(beeps(8, SPANS))
    Path("a.wav").write_bytes(wav_header(len(content)) + content)
    assert sedfbda(*listen, piped(wav_header(stated) + content)).out == sedfbda(*listen, "a.wav").out != ""


@pytest.mark.parametrize(
    "kind", ["flac flac", "ogg libopus", "mp3 mp3", "mka flac", "ts mp2", "aac aac", "au pcm_s16be"]
)
def test_other_containers_stream_too(sedfbda, listen, kind):
    suffix, codec = kind.split()
    content = encode(f"a.{suffix}", beeps(8, SPANS), codec).read_bytes()
    np.testing.assert_allclose(ended(sedfbda(*listen, piped(content)).out), SPANS, atol=0.25)


def test_what_cannot_be_heard_is_refused(refusal, listen):
    assert "in a container" in refusal(*listen, piped(b"words " * 100))
    assert "no such file" in refusal(*listen, "gone.wav")
    write_audio("secret.wav", beeps(1))
    assert "cannot be read" in refusal(*listen, f"file://{Path('secret.wav').resolve()}")
    assert "cannot be read" in refusal(*listen, write("list.m3u8", "#EXTM3U\n#EXTINF:1,\nsecret.wav\n"))


def test_lines_come_while_the_pipe_is_open_and_ctrl_c_ends_the_event(listen):
    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [*COMMAND, *listen, "-"], bufsize=0, env=environment, preexec_fn=interruptible, **pipes
    ) as child:
        child.stdin.write(wav_header(0))
        child.stdin.writelines([pcm(piece) for piece in np.split(beeps(5, [(4, 5)]), 50)])
        start = json.loads(child.stdout.readline())
        assert "has stalled" in child.stderr.readline().decode()
        child.send_signal(signal.SIGINT)
        [end] = lines(child.stdout.read())
        assert child.wait(30) == 130 and b"Traceback" not in child.stderr.read()
    assert (start["offset"], end["onset"]) == (None, start["onset"]) and 4.7 < end["offset"] <= 5


@contextmanager
def served(*answers):
    """A loopback server. Each connection gets the next answer, which is a function of its socket."""

    def serve():
        for answer in answers:
            with server.accept()[0] as connection:
                connection.recv(10_000)
                answer(connection)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://user:secret@127.0.0.1:{server.getsockname()[1]}/live"


def endless(content, breaks):
    def answer(connection):
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + content)
        if breaks:
            time.sleep(0.5)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    return answer


def test_a_live_url_that_breaks_is_opened_again_and_the_lost_time_counts(sedfbda, listen, monkeypatch):
    monkeypatch.setattr("sedfbda.listening.sources.RECONNECTION_WAITS", [1.0])
    content, began = wav_header(2**32 - 1) + pcm(beeps(4, [(1, 2)])), datetime.now().astimezone()
    with served(endless(content, breaks=True), endless(content, breaks=False)) as url:
        said = sedfbda(*listen, url)
    first, second = ended(said.out)[:, 0]
    assert "the connection broke" in said.err and "secret" not in said.err
    assert first == pytest.approx(1, abs=0.2) and 6.2 < second < 9
    times = [datetime.fromisoformat(line["time"]) for line in lines(said.out)]
    assert began - timedelta(seconds=10) < min(times) and max(times) < datetime.now().astimezone()


def test_an_established_stream_is_expected_to_go_on(refusal, listen, monkeypatch):
    monkeypatch.setattr("sedfbda.listening.sources.ESTABLISHED_SECONDS", 0)
    monkeypatch.setattr("sedfbda.listening.sources.RECONNECTION_WAITS", [0])
    with served(endless(wav_header(0) + pcm(beeps(1)), breaks=False), lambda connection: None) as url:
        assert "did not come back" in refusal(*listen, url)


def test_a_url_with_a_length_is_a_file(sedfbda, refusal, listen):
    content = write_audio("a.flac", beeps(8, SPANS)).read_bytes()
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(content)
    with served(lambda connection: connection.sendall(head + content)) as url:
        assert sedfbda(*listen, url).out == sedfbda(*listen, "a.flac").out
    with served(lambda connection: connection.sendall(head + content[:-30_000])) as url:
        assert "broke off" in refusal(*listen, url)


@pytest.mark.parametrize(
    ("waits", "lost"),
    [
        ([0.1] * 50, []),
        ([0.1] * 10 + [3.1] + [0.0] * 30 + [0.1] * 40, []),  # it catches up at once
        ([0.1] * 10 + [3.1] + [0.05] * 60 + [0.1] * 40, []),  # or bit by bit
        ([0.1] * 10 + [3.1] + [0.1] * 40, [(10, 3.0)]),
        ([0.1] * 10 + [3.1] + [0.0] * 10 + [0.1] * 60, [(10, 2.0)]),
    ],
)
def test_a_stall_loses_only_the_time_that_never_comes(waits, lost):
    now = [0.0]

    def blocks():
        for number, wait in enumerate(waits):
            now[0] += wait
            yield np.full((10, 1), number)

    items = list(with_lost_time(blocks(), 100, lambda: now[0]))
    assert [(place, round(item.seconds, 6)) for place, item in enumerate(items) if isinstance(item, Gap)] == lost
    assert [item[0, 0] for item in items if not isinstance(item, Gap)] == list(range(len(waits)))


@pytest.mark.parametrize("is_live", [True, False])
def test_only_a_live_source_is_dropped_when_it_outruns_the_machine(monkeypatch, caplog, is_live):
    monkeypatch.setattr("sedfbda.listening.listener.MOST_BEHIND_SECONDS", 0.1)

    class Paced(Feed):
        name, rate = "paced", 100

        def __iter__(self):
            for number in range(50):
                time.sleep(0.01)
                yield np.full((1, 1), number)

    class Slow:
        seconds, heard = 0.0, {}

        def push(self, block):
            time.sleep(0.04)
            self.heard = self.heard | {block.item(): self.seconds}
            return self.skip(0.01)

        def skip(self, seconds):
            self.seconds += seconds
            return []

        def flush(self):
            return []

    Paced.is_live, stream = is_live, Slow()
    list(Listener(Paced()).lines(stream))
    assert "Raise --latency" in caplog.text and (len(stream.heard) < 50) == is_live
    assert list(stream.heard.values()) == pytest.approx([number / 100 for number in stream.heard])


def test_a_device_is_found_by_name_and_its_loss_ends_the_events(sedfbda, refusal, listen, monkeypatch, capsys):
    class PortAudioError(Exception):
        pass

    devices = [{"index": 0, "name": "USB mic", "max_input_channels": 1, "default_samplerate": 16_000.0}]

    def query_devices(device=None, kind=None):
        if device not in (None, 0, "USB"):
            raise ValueError
        return devices[0] if kind else devices

    @contextmanager
    def input_stream(rate, **settings):
        samples, turns = beeps(5, [(4, 5)])[:, None], count()

        def read(size):
            block = samples[next(turns) * size :][:size]
            if not len(block):
                raise PortAudioError("Device unavailable")
            return block, False

        yield SimpleNamespace(read=read, read_available=0)

    library = SimpleNamespace(PortAudioError=PortAudioError, query_devices=query_devices, InputStream=input_stream)
    monkeypatch.setitem(sys.modules, "sounddevice", library)
    assert "0 (USB mic)" in refusal(*listen, "headset")
    with pytest.raises(SystemExit, match="1"):
        sedfbda(*listen, "USB")
    said = capsys.readouterr()
    np.testing.assert_allclose(ended(said.out), [(4, 5)], atol=0.2)
    assert "USB mic cannot be recorded" in said.err
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert "`listen` extra" in refusal(*listen)
