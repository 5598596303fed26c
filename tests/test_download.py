"""`sedfbda download`, against a server on the loopback address."""

import hashlib
import io
import json
import shlex
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from helpers import FRONT_END, STRONG_HEADER, write

from sedfbda import DESEDDataModule


def tar_of(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname = (
                (len(data), tarfile.REGTYPE, "") if data else (0, tarfile.SYMTYPE, "..")
            )
            tar.addfile(member, io.BytesIO(data))
    return content.getvalue()


class Zenodo(BaseHTTPRequestHandler):
    def do_GET(self):
        server, status = self.server, 200
        server.agents.add(self.headers["User-Agent"])
        if server.refusals:
            status, wait = server.refusals.pop()
            self.send_response(status)
            self.send_header("Retry-After", wait)
            return self.end_headers()
        if self.path.startswith("/api/records/"):
            listed = [
                {"key": name, "checksum": f"md5:{hashlib.md5(data).hexdigest()}"} for name, data in server.files.items()
            ]
            body = whole = json.dumps({"files": listed}).encode()
        else:
            start = int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
            server.starts.append(start)
            status, whole = 206, server.files[self.path.split("/")[-1].split("?")[0]][start:]
            body = server.spoil(whole)
        self.send_response(status)
        self.send_header("Content-Length", str(len(whole)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def zenodo(corpus, monkeypatch):
    def files(pattern):
        return {
            path.relative_to(corpus).as_posix(): path.read_bytes() for path in corpus.glob(pattern) if path.is_file()
        }

    with zipfile.ZipFile(synthetic := io.BytesIO(), "w") as zipped:
        for name, data in files("*/train/synthetic20/**/*").items():
            zipped.writestr("dcase_synth/" + name.replace("synthetic20", "synthetic21_train"), data)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Zenodo) as server:
        server.starts, server.spoil, server.agents, server.refusals = [], bytes, set(), []
        server.command = "download", "DESED", "--host", f"http://127.0.0.1:{server.server_port}"
        server.files = {
            "audioset_metadata.tar.gz": tar_of(files("metadata/train/*.tsv") | files("metadata/validation/*")),
            "audioset_strong.tsv": STRONG_HEADER.encode(),
            "DESED_public_eval.tar.gz": tar_of(
                {f"dataset/{name}": data for name, data in files("*/eval/**/*").items()}
            ),
            "dcase_synth.zip": synthetic.getvalue(),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_fit_finds_what_is_downloaded_and_nothing_is_replaced(sedfbda, zenodo):
    own = write("DESED/metadata/train/unlabel_in_domain.tsv", "filename\nmine.wav\n")
    printed = sedfbda(*zenodo.command).out
    assert "YouTube" in printed and "2021" in printed
    splits = DESEDDataModule("DESED", front_end=FRONT_END).corpus.splits
    assert [len(splits[name].clips) for name in ("synthetic", "validation", "test")] == [34, 6, 8]
    assert len(splits["weak"].missing) == 10
    assert Path("DESED/metadata/train/audioset_strong.tsv").exists() and "mine" in own.read_text()
    sedfbda(*zenodo.command)
    assert len(zenodo.starts) == 4


def test_the_printed_command_fetches_the_strong_clips_into_the_root(sedfbda, zenodo):
    printed = sedfbda(*zenodo.command, "--parts", "strong").out
    [[_, *arguments]] = (shlex.split(line) for line in printed.splitlines() if line.startswith("  python "))
    write("empty/desed.py", "def download_audioset_data(directory, audioset=False): print(directory, audioset)")
    output = subprocess.check_output([sys.executable, *arguments], cwd="empty", text=True)
    assert output == f"{Path('DESED').resolve()} True\n"


def test_a_broken_download_resumes(sedfbda, refusal, zenodo):
    zenodo.spoil = lambda body: body[:200_000]
    assert "resume" in refusal(*zenodo.command, "--parts", "public")
    zenodo.spoil = bytes
    sedfbda(*zenodo.command, "--parts", "public")
    assert zenodo.starts[-1] > 100_000
    assert len(list(Path("DESED/audio/eval/public").iterdir())) == 8


def test_it_names_itself_waits_as_asked_and_reports_the_status(sedfbda, refusal, zenodo, monkeypatch):
    monkeypatch.setattr("sedfbda.datasets.download.time.sleep", (waits := []).append)
    zenodo.refusals = [(403, "")]
    assert "status 403 Forbidden" in refusal(*zenodo.command, "--parts", "strong")
    zenodo.refusals = [(429, "86400")]
    assert "status 429 Too Many Requests; Retry-After: 86400" in refusal(*zenodo.command, "--parts", "strong")
    zenodo.refusals = [(503, "7"), (429, "30")]
    assert "is unpacked" in sedfbda(*zenodo.command, "--parts", "strong").out
    assert waits == [30, 7] and [agent.split("/")[0] for agent in zenodo.agents] == ["sedfbda"]


def test_a_wrong_checksum_unpacks_nothing(refusal, zenodo):
    zenodo.spoil = lambda body: body[:-1] + b"x"
    assert "checksum" in refusal(*zenodo.command, "--parts", "public")
    assert not [path for path in Path("DESED").rglob("*") if path.is_file()]


def test_an_archive_cannot_write_outside_the_root(refusal, zenodo):
    zenodo.files["audioset_metadata.tar.gz"] = tar_of({"link": b"", "link/through.txt": b"x", "../outside.txt": b"x"})
    assert "leads out" in refusal(*zenodo.command, "--parts", "metadata")
    assert [path.name for path in Path().iterdir()] == ["DESED"]
