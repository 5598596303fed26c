"""From FFmpeg's packets to samples, for files and for streams."""

from collections.abc import Iterator

import av
import numpy as np

from sedfbda.audio import headers
from sedfbda.audio.samples import BLOCK_SAMPLES, as_block, to_mono
from sedfbda.errors import InputError

GAP_SECONDS = 0.1  # timestamps jitter by less
MAX_SKIPPED_SECONDS = 24 * 3600
# Playlists and scripts name other files and URLs, so no such format is among these.
FORMATS = "wav,w64,aiff,caf,au,nistsphere,flac,wv,ape,ogg,mp3,aac,ac3,eac3,amr,asf,mov,matroska,avi,flv,mpeg,mpegts"


def sound_track(container: av.container.InputContainer) -> av.AudioStream | None:
    """The first that can be decoded."""
    tracks = container.streams.audio
    return next((stream for stream in tracks if stream.codec_context and stream.codec_context.channels), None)


class Decoding:
    """One pass over a sound track. As it goes on, `seconds` grows, and `has_lost_sound` and `failure` may be set.

    Args:
        name: What messages call the source.
        container: The open source.
        stream: Its track.
    """

    def __init__(self, name: object, container: av.container.InputContainer, stream: av.AudioStream) -> None:
        self.name, self.container, self.stream = name, container, stream
        self.decoder, self.channels = stream.codec_context, stream.codec_context.channels
        self.seconds = self.skipped_seconds = 0.0
        self.origin_seconds = headers.origin_seconds(container)  # the timestamp at which `seconds` is zero
        self.has_lost_sound = False
        self.failure: av.FFmpegError | None = None  # what ended the reading early

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each piece's rate and (samples, channels). Time without sound, as in a video, is filled with silence."""
        may_pause = self.container.format.name not in ("flac", "ogg")
        for frame in self._frames():
            rate = frame.sample_rate
            gap = self.measure_gap(frame)
            if gap > GAP_SECONDS:
                self.skipped_seconds += gap
                if self.skipped_seconds > MAX_SKIPPED_SECONDS:
                    raise unreadable(self.name, "its timestamps skip more than the limit of 24 hours")
                yield from ((rate, piece) for piece in _silence(round(gap * rate), self.channels))
                self.seconds += round(gap * rate) / rate
                self.has_lost_sound |= not may_pause
            yield rate, self._samples(frame)
            self.seconds += frame.samples / rate

    def measure_gap(self, frame: av.AudioFrame) -> float:
        """The seconds between the samples so far and the frame's timestamp."""
        if frame.pts is None:
            return 0.0
        return float(frame.pts * self.stream.time_base) - self.origin_seconds - self.seconds

    def packets_after(self, last: av.Packet) -> Iterator[av.Packet]:
        """Any that FFmpeg does not find."""
        return iter(())

    def _frames(self) -> Iterator[av.AudioFrame]:
        has_failed = False
        for packet in self._packets():
            try:
                frames = self.decoder.decode(packet)
            except av.FFmpegError:
                if packet is not None and packet.size >= self.stream.codec_context.block_align:  # not a stray byte
                    has_failed |= not headers.holds_tags(packet)
                self.has_lost_sound |= self.container.format.name == "flac"
                continue
            self.has_lost_sound |= has_failed and bool(frames)  # junk at the very end is no loss
            yield from frames

    def _packets(self) -> Iterator[av.Packet | None]:
        """Every packet, then None, which empties the decoder."""
        last = None
        try:
            for packet in self.container.demux(self.stream):
                if packet.size:
                    last = packet
                    yield packet
        except av.FFmpegError as error:
            self.has_lost_sound, self.failure = True, error
        if last is not None:
            yield from self.packets_after(last)
        yield None

    def _samples(self, frame: av.AudioFrame) -> np.ndarray:
        """(samples, channels), with as many channels as the track starts with."""
        array = frame.to_ndarray()
        samples = array.T if frame.format.is_planar else array.reshape(frame.samples, -1)
        if samples.shape[1] == self.channels:
            return samples
        return to_mono(as_block(samples, None, self.name))[:, None].repeat(self.channels, 1)


def unreadable(name: object, reason: str) -> InputError:
    return InputError(f"{name} cannot be read: {reason}. Give a WAV, FLAC, Ogg, MP3 or m4a file, or a video.")


def _silence(samples: int, channels: int) -> Iterator[np.ndarray]:
    for first in range(0, samples, BLOCK_SAMPLES):
        yield np.zeros((min(BLOCK_SAMPLES, samples - first), channels), np.float32)
