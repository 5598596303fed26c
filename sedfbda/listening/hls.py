"""HTTP Live Streaming. FFmpeg does not pass `ca_file` on to segments, so it only demuxes what is fetched here."""

import io
import logging
import re
import tempfile
from pathlib import Path
from urllib.parse import urljoin

import av
import requests
from urllib3.exceptions import HTTPError

from sedfbda.audio.decoding import GAP_SECONDS, Decoding
from sedfbda.errors import InputError
from sedfbda.listening.urls import convert_error, redact_url, request_url

log = logging.getLogger(__name__)

MAX_RESOURCE_BYTES = 2**28
DISCONTINUITY_FRAGMENT = "#discontinuity"  # marks the URL of a segment that follows EXT-X-DISCONTINUITY
OPTIONS = {"http_persistent": "0", "http_multiple": "0"}  # both need FFmpeg's own HTTP client


class HLSClient:
    """`open_resource` is PyAV's `io_open`.

    Attributes:
        discontinuity_count: The discontinuities that were fetched, and that no timestamp has shown yet.
    """

    def __init__(self, playlist_url: str) -> None:
        self.discontinuity_count = 0
        self._session, self._playlist_urls = requests.Session(), {playlist_url}

    def open_resource(self, url: str, flags: int, options: dict[str, str]) -> io.BytesIO:
        """A playlist, a key or a segment. A segment that cannot be fetched is empty, so the stream goes on."""
        http_url = url.removeprefix("crypto+")
        self.discontinuity_count += url.endswith(DISCONTINUITY_FRAGMENT)
        try:
            content, final_url = self._fetch(http_url, options)
        except (OSError, HTTPError) as error:
            if url in self._playlist_urls:
                raise convert_error(error) from None
            log.warning(f"{redact_url(http_url)} cannot be fetched ({type(error).__name__}), and is skipped.")
            return io.BytesIO()
        if content.startswith(b"#EXTM3U"):
            self._playlist_urls.add(url)
            return io.BytesIO(_rewrite_playlist(content.decode(errors="replace"), final_url).encode())
        return io.BytesIO(content if http_url == url else _decrypt_segment(content, options))

    def _fetch(self, url: str, options: dict[str, str]) -> tuple[bytes, str]:
        """The content, within the byte range in `options`, and the URL after redirects."""
        start, stop = int(options.get("offset", 0)), int(options.get("end_offset", 0))
        with request_url(self._session, url, {"Range": f"bytes={start}-{stop - 1}"} if stop else {}) as response:
            content = response.raw.read(MAX_RESOURCE_BYTES + 1, decode_content=True)
        if len(content) > MAX_RESOURCE_BYTES:
            raise InputError(f"{redact_url(url)} is larger than the limit of 256 MiB for an HLS segment.")
        ignores_range = stop and response.status_code != requests.codes.partial_content
        return content[start:stop] if ignores_range else content, response.url


class HLSDecoding(Decoding):
    """Timestamps restart at a discontinuity (RFC 8216, 4.3.2.3), where no time is missing."""

    def __init__(self, decoding: Decoding, client: HLSClient) -> None:
        super().__init__(decoding.name, decoding.container, decoding.stream)
        self._client = client
        for stream in self.container.streams:
            if stream is not self.stream:  # so that the other variants are not fetched
                stream.discard = av.stream.Discard.all

    def measure_gap(self, frame: av.AudioFrame) -> float:
        gap_seconds = super().measure_gap(frame)
        if abs(gap_seconds) <= GAP_SECONDS or not self._client.discontinuity_count:
            return gap_seconds
        self._client.discontinuity_count -= 1
        self.origin_seconds += gap_seconds
        return 0.0


def _rewrite_playlist(playlist: str, base_url: str) -> str:
    """With absolute URLs, since FFmpeg sees no redirect, and with `DISCONTINUITY_FRAGMENT`."""
    lines, fragment = [], ""
    for line in filter(None, map(str.strip, playlist.splitlines())):
        if line == "#EXT-X-DISCONTINUITY":
            fragment = DISCONTINUITY_FRAGMENT
        if line.startswith("#"):
            lines.append(re.sub(r'(?<=URI=")[^"]*', lambda match: urljoin(base_url, match[0]), line))
        else:
            lines.append(urljoin(base_url, line) + fragment)
            fragment = ""
    return "\n".join(lines) + "\n"


def _decrypt_segment(content: bytes, options: dict[str, str]) -> bytes:
    """AES-128, by FFmpeg's `crypto` protocol."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "segment")
        path.write_bytes(content)
        with av.open(
            f"crypto+file:{path}", format="data", options={key: options[key] for key in ("key", "iv")}
        ) as file:
            return b"".join(map(bytes, file.demux()))
