"""`listen`'s sources without a model: WAV trailers, HLS on loopback servers, and the system clock."""

import io
import shutil
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import beeps, encode, write, write_audio

from sedfbda import InputError
from sedfbda.events import Event
from sedfbda.listening.feed import Feed
from sedfbda.listening.listener import Listener
from sedfbda.listening.sources import Pipe, open_feed

needs_openssl = pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
DISCONTINUITY = "#EXT-X-DISCONTINUITY"


class FileHandler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/moved/list.m3u8":
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", "/list.m3u8")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(tls_context=None):
    """Yields the URL of the working directory."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls_context else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_openssl(arguments):
    subprocess.run(["openssl", *arguments.split()], check=True, capture_output=True)


def encode_segment(start_seconds):
    return encode(f"{start_seconds}.ts", beeps(2), "mp2", starts_at=start_seconds)


def write_playlist(*items, is_live=False):
    """Each item is a tag, a URL, or the first timestamp of a new segment of 2 s."""
    items = [str(encode_segment(item)) if isinstance(item, int) else item for item in items]
    lines = [item if item.startswith("#") else f"#EXTINF:2,\n{item}" for item in items]
    write("list.m3u8", "\n".join(["#EXTM3U", "#EXT-X-TARGETDURATION:2", *lines, "" if is_live else "#EXT-X-ENDLIST"]))


def measure_seconds(feed):
    return sum(map(len, feed)) / feed.rate


@pytest.mark.parametrize("chunk_id", [b"LIST", b"id3 ", b"iXML"])
def test_metadata_after_a_wavs_samples_is_not_audio(chunk_id):
    content = write_audio("a.wav", beeps(1)).read_bytes()
    expected = np.concatenate(list(open_feed("a.wav")))
    chunks = content[8:] + chunk_id + struct.pack("<I", 100_000) + np.random.default_rng(0).bytes(100_000)
    Path("a.wav").write_bytes(content := b"RIFF" + struct.pack("<I", len(chunks)) + chunks)
    with serve_directory() as url:
        for feed in (Pipe(io.BytesIO(content), "pipe"), open_feed(f"{url}/a.wav")):
            np.testing.assert_array_equal(np.concatenate(list(feed)), expected)


def test_concatenated_wavs_and_a_trailing_tag_give_only_their_samples():
    content = write_audio("a.wav", beeps(1)).read_bytes() + b"note\3\0\0\0abc\0"
    expected = np.concatenate(list(open_feed("a.wav")) * 2)
    feed = Pipe(io.BytesIO(2 * content + b"TAG" + 125 * b"x"), "pipe")
    np.testing.assert_array_equal(np.concatenate(list(feed)), expected)
    with pytest.raises(InputError, match="another format"):
        list(Pipe(io.BytesIO(content + write_audio("b.wav", beeps(1), 8000).read_bytes()), "pipe"))


@pytest.mark.parametrize(
    ("items", "expected_seconds"),
    [
        ([0, 2, DISCONTINUITY, 3600], 6),
        ([3600, DISCONTINUITY, 0, DISCONTINUITY, 900, 902], 8),
        ([0, 2, "missing.ts", 6], 8),
        ([10, DISCONTINUITY, 0, "missing.ts", 4], 8),
    ],
)
def test_an_hls_discontinuity_adds_no_time_and_a_missing_segment_does(items, expected_seconds):
    write_playlist(*items)
    with serve_directory() as url:
        assert measure_seconds(open_feed(f"{url}/moved/list.m3u8")) == pytest.approx(expected_seconds, abs=0.2)


def test_hls_reads_a_variant_with_byte_ranges():
    first, second = (encode_segment(start_seconds).read_bytes() for start_seconds in (0, 2))
    Path("all.ts").write_bytes(first + second)
    write_playlist(f"#EXT-X-BYTERANGE:{len(first)}@0", "all.ts", f"#EXT-X-BYTERANGE:{len(second)}", "all.ts")
    write("main.m3u8", "#EXTM3U\n" + 2 * "#EXT-X-STREAM-INF:BANDWIDTH=1\nlist.m3u8\n")
    with serve_directory() as url:
        assert measure_seconds(open_feed(f"{url}/main.m3u8")) == pytest.approx(4, abs=0.2)


@needs_openssl
def test_hls_decrypts_segments():
    key, iv = Path("key.bin"), "01" * 16
    key.write_bytes(bytes(range(16)))
    run_openssl(f"enc -aes-128-cbc -K {key.read_bytes().hex()} -iv {iv} -in {encode_segment(0)} -out encrypted.ts")
    write_playlist(f'#EXT-X-KEY:METHOD=AES-128,URI="{key}",IV=0x{iv}', "encrypted.ts")
    with serve_directory() as url:
        assert measure_seconds(open_feed(f"{url}/list.m3u8")) == pytest.approx(2, abs=0.2)


def test_an_hls_playlist_cannot_name_a_local_file():
    write_playlist(encode_segment(0).resolve().as_uri())
    with serve_directory() as url, pytest.raises(InputError, match="cannot be read"):
        open_feed(f"{url}/list.m3u8")


def test_a_live_playlist_that_disappears_is_a_broken_connection(monkeypatch):
    monkeypatch.setattr("sedfbda.listening.sources.RECONNECTION_WAITS", [0])
    write_playlist(0, 2, is_live=True)
    with serve_directory() as url:
        feed = open_feed(f"{url}/list.m3u8")
        Path("list.m3u8").unlink()
        with pytest.raises(InputError, match="did not come back"):
            list(feed)


@needs_openssl
def test_hls_over_https_trusts_only_ssl_cert_file(monkeypatch):
    key_options = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem"
    run_openssl(f"req -x509 {key_options} -out ca.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("ca.pem", "key.pem")
    write_playlist(0, 2, 4)
    with serve_directory(context) as url:
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)
        with pytest.raises(InputError, match="cannot be read"):
            open_feed(f"{url}/list.m3u8")
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        assert measure_seconds(open_feed(f"{url}/list.m3u8")) == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize("step_hours", [5, -5])
def test_event_times_follow_a_step_of_the_system_clock(monkeypatch, step_hours):
    class LiveFeed(Feed):
        name, rate, is_live = "live", 1000, True

        def __iter__(self):
            return iter(np.zeros((2, 1, 1)))

    clock_step = timedelta()
    monkeypatch.setattr("sedfbda.listening.listener.datetime", SimpleNamespace(now=lambda: datetime.now() + clock_step))
    lines = Listener(LiveFeed()).lines(SimpleNamespace(push=lambda _: [Event(0, 1, "a", 1)], flush=list))
    before = datetime.fromisoformat(next(lines)["time"])
    clock_step = timedelta(hours=step_hours)
    [after] = (datetime.fromisoformat(line["time"]) for line in lines)
    assert abs(after - before - clock_step) < timedelta(seconds=1)
