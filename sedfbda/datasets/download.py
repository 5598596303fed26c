"""DESED's public archives, fetched from Zenodo and unpacked into the layout that `fit` finds."""

import logging
import shutil
import tarfile
import time
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import pooch
import requests
from tqdm.auto import tqdm
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from sedfbda.errors import InputError
from sedfbda.files import atomic, write_text
from sedfbda.formats.desed_layout import DESED_LAYOUTS

log = logging.getLogger(__name__)

ZENODO = "https://zenodo.org"
TIMEOUT_SECONDS = 60
ATTEMPTS, MAX_WAIT_SECONDS = 5, 600
MAX_UNPACKED_BYTES = 200 * 2**30
_TABLES = {PurePosixPath(table).name: table for layouts in DESED_LAYOUTS.values() for _, _, table in layouts}


class Archive(NamedTuple):
    record: int
    name: str
    folder: str = ""  # under the root


ARCHIVES = {
    "metadata": Archive(4639776, "audioset_metadata.tar.gz"),
    "strong": Archive(6444477, "audioset_strong.tsv"),
    "public": Archive(4560759, "DESED_public_eval.tar.gz"),
    "synthetic": Archive(6026841, "dcase_synth.zip", "dcase_synth"),
}


def download(archive: Archive, root: Path, host: str = ZENODO) -> None:
    """Fetch, check and unpack one archive, unless that is done. A file that is already there is never replaced."""
    if (done := root / ".downloads" / f"{archive.name}.done").exists():
        return
    url = f"{host}/record/{archive.record}/files/{archive.name}?download=1"
    try:
        checksum = _published_checksum(archive, host)
        file = Path(pooch.retrieve(url, checksum, archive.name, done.parent, downloader=_resuming_download))
    except requests.RequestException as error:
        answer = error.response
        cause = type(error).__name__ if answer is None else f"status {answer.status_code} {answer.reason}"
        asked = answer is not None and answer.headers.get("Retry-After")
        cause += f"; Retry-After: {asked}" if asked else ""
        raise InputError(f"{url} could not be fetched ({cause}). Run the same command to resume.") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(
            f"{archive.name} does not match its record's checksum, and was discarded. Try again."
        ) from None
    try:
        _unpack(file, root / archive.folder)
    except (tarfile.TarError, zipfile.BadZipFile) as error:
        raise InputError(f"{file} cannot be unpacked ({error}). Unpack it by hand into {root}.") from None
    write_text(done, checksum)
    file.unlink()


def _get(url: str, headers: dict[str, str] | None = None) -> requests.Response:
    """Zenodo turns away clients that do not name themselves, and tells the others when to come back."""
    headers = {"User-Agent": f"sedfbda/{version('sedfbda')}", **(headers or {})}
    for attempts_left in reversed(range(ATTEMPTS)):
        response = requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        wait = _asked_wait(response)
        if wait is None or wait > MAX_WAIT_SECONDS or not attempts_left:
            break
        response.close()
        log.info(f"The server answered {response.status_code} {response.reason}. Trying again in {wait:.0f} s.")
        time.sleep(wait)
    return response


def _asked_wait(response: requests.Response) -> float | None:
    try:
        return None if response.ok else Retry().parse_retry_after(response.headers["Retry-After"])
    except KeyError, InvalidHeader:
        return None


def _published_checksum(archive: Archive, host: str) -> str:
    response = _get(f"{host}/api/records/{archive.record}")
    response.raise_for_status()
    for file in response.json().get("files", ()):
        if file.get("key") == archive.name and file.get("checksum"):
            return file["checksum"]
    raise InputError(f"Record {archive.record} at {host} lists no checksum for {archive.name}, so it was not fetched.")


def _resuming_download(url: str, output: str, _: object) -> None:
    """A downloader for pooch, whose own starts afresh each time."""
    part = Path(output).with_name(url.rpartition("/")[2].partition("?")[0] + ".part")
    held = part.stat().st_size if part.exists() else 0
    headers = {"Range": f"bytes={held}-", "Accept-Encoding": "identity"}
    with _get(url, headers) as response:
        if response.status_code != requests.codes.range_not_satisfiable:  # that is, nothing is left to fetch
            response.raise_for_status()
            held = held if response.status_code == requests.codes.partial_content else 0
            total = held + int(response.headers.get("Content-Length", 0))
            bar = tqdm(desc=part.stem, total=total, initial=held, unit="B", unit_scale=True, disable=None)
            with bar, part.open("ab" if held else "wb") as file:
                for chunk in response.iter_content(2**16):
                    bar.update(file.write(chunk))
    part.replace(output)


def _members(file: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """The name, size and content of each plain file. Links and devices are passed over."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, zipped.open(entry)
    elif file.suffix == ".gz":
        with tarfile.open(file) as tar:
            for member in tar:
                content = tar.extractfile(member) if member.isfile() else None
                if content:
                    yield member.name, member.size, content
    else:
        with file.open("rb") as content:
            yield file.name, file.stat().st_size, content


def _unpack(file: Path, folder: Path) -> None:
    total = 0
    for name, size, content in tqdm(_members(file), f"Unpacking {file.name}", leave=False, disable=None):
        parts, total = PurePosixPath(name.replace("\\", "/")).parts, total + size
        if parts[0] == "/" or ".." in parts or ":" in name or total > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{file} holds {name}, which leads out of the folder or past 200 GB. It was not unpacked further."
            )
        top = next((depth for depth, part in enumerate(parts[:-1]) if part in ("audio", "metadata")), None)
        if top is None and parts[-1] in _TABLES:
            parts = ("metadata", _TABLES[parts[-1]])
        if not (target := folder.joinpath(*parts[top:])).exists():
            with atomic(target) as partial, partial.open("wb") as output:
                shutil.copyfileobj(content, output)
