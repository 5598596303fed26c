"""Files, pipes and URLs as feeds."""

import errno
import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO, cast

import av
import numpy as np
import requests

from sedfbda.audio import Recording
from sedfbda.audio.clock import start_of
from sedfbda.audio.decoding import FORMATS, Decoding, sound_track
from sedfbda.audio.finding import AUDIO_SUFFIXES
from sedfbda.audio.samples import as_block, require_within_limits, resample
from sedfbda.errors import InputError
from sedfbda.listening import hls
from sedfbda.listening.feed import Feed, Gap, seconds_of, with_lost_time
from sedfbda.listening.microphone import Microphone
from sedfbda.listening.urls import TIMEOUT_SECONDS, ResponseReader, get_ca_file, redact_url, request_url
from sedfbda.listening.wav_reader import WavReader

log = logging.getLogger(__name__)

ESTABLISHED_SECONDS = 60  # a stream that has run for so long is expected to go on
RECONNECTION_WAITS = (0.5, 1, 2, 4, 8, 15, 30)
_WITHOUT_TIMESTAMPS = {"wav", "w64", "aiff", "caf", "au", "flac", "mp3", "aac", "ac3", "eac3", "amr"}
_PROMPTLY = {
    "ignore_length": "1",  # a WAV's stated size, which a recorder cannot know
    "max_size": "4096",  # of a WAV packet
    "max_probe_packets": "1",
    "analyzeduration": "2000000",  # microseconds, at most
}
_FOR_PIPES = {**_PROMPTLY, "format_whitelist": f"{FORMATS},nut", "protocol_whitelist": "none"}
_FOR_URLS = {
    **_PROMPTLY,
    "format_whitelist": f"{FORMATS},nut,rtsp,rtp",
    "protocol_whitelist": "http,https,tcp,tls,udp,rtp,rtmp,rtmps,srt,crypto,httpproxy",  # a playlist can name no file
    "tls_verify": "1",
}
_FOR_HLS = {**_FOR_URLS, **hls.OPTIONS, "format_whitelist": f"{FORMATS},hls"}


def open_feed(source: str | None, channel: int | None = None, time_expansion: float | None = None) -> Feed:
    """A file, a URL, `-` or a named pipe, or else a device's name or number. None is the default microphone."""
    if source is None:
        return Microphone(None, channel, time_expansion)
    if source == "-":
        if sys.stdin.isatty():
            raise InputError("Nothing is piped in. Put a command that writes audio before `| sedfbda listen`.")
        return Pipe(open(sys.stdin.fileno(), "rb", buffering=0, closefd=False), "The pipe", time_expansion)
    if "://" in source:
        return _open_url_feed(source, time_expansion)
    path = Path(source)
    if path.is_fifo():
        return Pipe(path.open("rb", buffering=0), source, time_expansion)
    if path.exists() or path.suffix.lower() in AUDIO_SUFFIXES:
        return File(path, time_expansion)
    return Microphone(source, channel, time_expansion)


def _open_url_feed(url: str, time_expansion: float | None) -> Feed:
    feed = Address(url, time_expansion)
    if feed.is_live or feed.decoding.container.format.name != "wav" or not url.lower().startswith("http"):
        return feed
    feed.decoding.container.close()  # a finite WAV may end in metadata, which only `WavReader` finds
    try:
        response = request_url(requests.Session(), url, {})
        return Pipe(cast(BinaryIO, ResponseReader(response)), feed.name, time_expansion)
    except (OSError, av.FFmpegError) as error:
        raise InputError(f"{feed.name} cannot be read ({type(error).__name__}). Check the address.") from None


class File(Feed):
    is_file = True

    def __init__(self, path: Path, time_expansion: float | None = None) -> None:
        self.recording = Recording(path, time_expansion=time_expansion)
        self.name, self.start = str(path), start_of(self.recording)
        self.rate, self.time_expansion = self.recording.playback_rate, self.recording.time_expansion

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from self.recording.blocks(self.recording.rate, keep_dc_offset=True)  # the stream removes it
        if self.recording.is_cut_short:
            raise InputError(f"{self.name} is cut short or damaged. {self.recording.duration:.1f} s were read.")


class Pipe(Feed):
    """Its times count the sound that comes."""

    def __init__(self, file: BinaryIO, name: str, time_expansion: float | None = None) -> None:
        self.name, self._reader = name, WavReader(file, name)
        self.decoding = _opened(self._reader, name, _FOR_PIPES)
        self.time_expansion = self._reader.time_expansion or time_expansion
        self.rate = self.decoding.decoder.sample_rate

    def __iter__(self) -> Iterator[np.ndarray]:
        yield from _blocks(self.decoding, self.rate)
        if not self.decoding.seconds:
            raise InputError(f"{self.name} held no audio that can be streamed. Send WAV, FLAC, Ogg, MP3 or Matroska.")
        if self.decoding.has_lost_sound:
            raise InputError(f"{self.name} was cut short or damaged. {self.decoding.seconds:.1f} s were read.")
        if (declared := self._reader.time_expansion) not in (None, self.time_expansion or 1):
            raise InputError(
                f"{self.name} declares a time expansion of {declared:g} only after its samples, "
                f"so the events are wrong. Run it again with --time-expansion {declared:g}."
            )


class Address(Feed):
    """It is live unless it has a known length. A live one whose connection breaks is opened again."""

    def __init__(self, url: str, time_expansion: float | None = None) -> None:
        self.url, self.name, self.time_expansion = url, redact_url(url), time_expansion
        self.decoding = _open_url(url, self.name)
        self.rate, container = self.decoding.decoder.sample_rate, self.decoding.container
        has_parts = container.format.name in ("hls", "rtsp")
        self.is_live = container.duration is None if has_parts else (container.size or 0) <= 0

    def __iter__(self) -> Iterator[np.ndarray | Gap]:
        began = time.monotonic()
        while True:
            items: Iterable[np.ndarray | Gap] = _blocks(self.decoding, self.rate)
            if self.is_live and self.decoding.container.format.name in _WITHOUT_TIMESTAMPS:
                items = with_lost_time(items, self.rate)
            heard_until = math.inf  # on the clock. Sound can come late, but never early
            for item in items:
                heard_until = min(time.monotonic(), heard_until + seconds_of(item, self.rate))
                yield item
            failure = self.decoding.failure
            if not self.is_live:
                if failure:
                    raise InputError(f"{self.name} broke off after {self.decoding.seconds:.1f} s. Try it again.")
                return
            # FFmpeg cannot tell a server that is done from one that has crashed.
            is_closed = failure is None or failure.errno == errno.EIO
            if is_closed and time.monotonic() - began < ESTABLISHED_SECONDS:
                log.warning(f"{self.name} has closed its stream.")
                return
            self._reconnect()
            yield Gap(max(0.0, time.monotonic() - heard_until), "the connection broke")

    def _reconnect(self) -> None:
        log.warning(f"The connection to {self.name} broke. Trying it again.")
        channels = self.decoding.channels
        for wait in RECONNECTION_WAITS:
            time.sleep(wait)
            try:
                self.decoding = _open_url(self.url, self.name)
            except InputError:
                continue
            self.decoding.channels = channels
            return
        raise InputError(f"{self.name} did not come back in {len(RECONNECTION_WAITS)} tries. Check the connection.")


def _open_url(url: str, name: str) -> Decoding:
    try:
        return _opened(url, name, _FOR_URLS | {"ca_file": get_ca_file()}, timeout=TIMEOUT_SECONDS)
    except InputError as error:
        is_excluded_format = isinstance(error.__context__, av.ArgumentError)  # as HLS is from `_FOR_URLS`
        if not is_excluded_format or not url.lower().startswith("http"):
            raise
    client = hls.HLSClient(url)
    decoding = _opened(url, name, _FOR_HLS, timeout=TIMEOUT_SECONDS, format="hls", io_open=client.open_resource)
    return hls.HLSDecoding(decoding, client)


def _opened(source: Any, name: str, options: dict[str, str], **open_arguments: Any) -> Decoding:
    try:
        container = av.open(source, "r", options=options, **open_arguments)
    except av.FFmpegError as error:
        is_no_audio = isinstance(error, av.InvalidDataError | av.EOFError) or not isinstance(source, str)
        remedy = "It must give audio in a container, such as WAV, Ogg or MP3." if is_no_audio else "Check the address."
        raise InputError(f"{name} cannot be read: {error.strerror}. {remedy}") from None
    track = sound_track(container)
    if track is None:
        raise InputError(f"{name} has no sound track that can be streamed. Send WAV, FLAC, Ogg, MP3 or Matroska.")
    require_within_limits(name, track.codec_context.sample_rate, track.codec_context.channels, None)
    return Decoding(name, container, track)


def _blocks(decoding: Decoding, rate: int) -> Iterator[np.ndarray]:
    """It says where timestamps skip, and closes the source at the end."""
    skipped = 0.0
    with decoding.container:
        for own_rate, pieces in groupby(decoding, itemgetter(0)):
            require_within_limits(decoding.name, own_rate, decoding.channels, None)
            for block in resample((as_block(piece, None, decoding.name) for _, piece in pieces), own_rate, rate):
                if decoding.skipped_seconds > skipped:
                    log.warning(f"{decoding.name} skips {decoding.skipped_seconds - skipped:.1f} s, heard as silence.")
                    skipped = decoding.skipped_seconds
                yield block
