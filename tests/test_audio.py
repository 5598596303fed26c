"""Reading all the sound of a file, and nothing else."""

import os
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import FRONT_END, beeps, encode, write, write_audio

from sedfbda import InputError
from sedfbda.audio import Recording, Waveform
from sedfbda.audio.finding import report_passed_over
from sedfbda.data.store import FeatureStore
from sedfbda.models.log_mel import LogMel

SOUND = beeps(20, [(17, 18)])


def assert_whole(path, seconds=20, beep_at=17):
    recording = Recording(path)
    samples = recording.read(16_000)
    loud = np.flatnonzero(np.abs(samples) > 0.25) / 16_000
    assert (recording.duration, len(samples) / 16_000) == pytest.approx((seconds, seconds), abs=0.2)
    assert (loud[-1] - 1, recording.is_cut_short) == (pytest.approx(beep_at, abs=0.2), False)


@pytest.mark.parametrize(
    ("name", "subtype", "endian"),
    [
        *(("a.wav", subtype, "FILE") for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "DOUBLE", "ULAW")),
        *((name, "PCM_24", "FILE") for name in ("a.flac", "a.aiff", "a.w64", "a.rf64", "a.caf", "a.au")),
        ("a.wav", "PCM_16", "BIG"),
        ("a.ogg", "VORBIS", "FILE"),
    ],
)
def test_samples_equal_libsndfiles(name, subtype, endian):
    soundfile.write(name, np.stack([SOUND, SOUND[::-1]], 1), 16_000, subtype, endian)
    blocks = np.concatenate(list(Recording(name).blocks(16_000, keep_dc_offset=True)))
    np.testing.assert_allclose(blocks, soundfile.read(name)[0], atol=1e-5)


def test_an_mp3_in_blocks_equals_one_whole_read():
    path = write_audio("a.mp3", beeps(30, [(0, 30)], 24_000), 24_000)
    np.testing.assert_allclose(Recording(path).read(24_000), soundfile.read(path)[0], atol=1e-4)


@pytest.mark.parametrize("size", [0, 100_000, 100_001, 640_044, 2**32 - 1])
def test_a_wav_is_read_to_its_end_whatever_size_it_states(size):
    content = write_audio("a.wav", SOUND).read_bytes()
    sizes = struct.pack("<I", (size + 36) % 2**32), struct.pack("<I", size)
    Path("b.wav").write_bytes(content[:4] + sizes[0] + content[8:40] + sizes[1] + content[44:])
    assert_whole("b.wav")
    np.testing.assert_array_equal(Recording("b.wav").read(16_000), Recording("a.wav").read(16_000))


def test_a_wav_past_4_gib():
    content, size = write_audio("a.wav", SOUND).read_bytes(), 2**32 + 640_000
    with Path("a.wav").open("wb") as file:  # a sparse file, whose size has wrapped to that of its first 20 s
        file.write(content)
        file.seek(44 + size - 640_000)
        file.write(content[44:])
    count = 0
    for block in Recording("a.wav").blocks(16_000):
        count += len(block)
    assert count == size // 2 and block[-1, 0] == pytest.approx(SOUND[-1], abs=1e-4)


@pytest.mark.parametrize("tail", [b"guan" + struct.pack("<I", 5000) + b"x" * 5000, b"ID3\3\0\0" + b"x" * 5000])
def test_metadata_after_the_samples_is_not_sound(tail):
    Path("a.wav").write_bytes(write_audio("a.wav", SOUND).read_bytes() + tail)
    assert len(Recording("a.wav").read(16_000)) == len(SOUND)


@pytest.mark.parametrize("samples", [0, 1000, 10**7])
def test_a_flac_of_unknown_or_false_length(samples):
    content = write_audio("a.flac", SOUND).read_bytes()
    Path("a.flac").write_bytes(content[:22] + struct.pack(">I", samples) + content[26:])
    assert_whole("a.flac")


def test_a_variable_rate_mp3_without_its_length():
    samples = SOUND * ((np.arange(len(SOUND)) < 16_000) | (np.arange(len(SOUND)) >= 17 * 16_000))
    soundfile.write("a.mp3", samples, 16_000, bitrate_mode="VARIABLE", compression_level=0.2)
    content = Path("a.mp3").read_bytes()
    assert b"Xing" in content
    Path("a.mp3").write_bytes(content.replace(b"Xing", bytes(4)))
    assert abs(Recording("a.mp3").duration - 20) > 2
    assert_whole("a.mp3")


@pytest.mark.parametrize(("name", "rate"), [("a.mp3", 16_000), ("a.mp3", 32_000), ("a.ogg", 16_000)])
def test_joined_files(name, rate):
    first = write_audio(name, beeps(5)).read_bytes()
    Path(name).write_bytes(first + write_audio(name, beeps(20, [(17, 18)], rate), rate).read_bytes())
    assert_whole(name, 25, 22)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.aac", "aac"), ("a.webm", "libopus")])
def test_phones_and_browsers(name, codec):
    assert_whole(encode(name, SOUND, codec))


@pytest.mark.parametrize("name", ["a.mov", "a.mkv"])
def test_a_videos_sound_keeps_the_videos_times(name):
    assert_whole(encode(name, SOUND, "aac", with_video=True, starts_at=2), 22, 19)


@pytest.mark.parametrize("name", ["a.wav", "a.ogg", "a.mp3", "a.flac", "a.aiff"])
def test_a_truncated_recording_is_noticed(name):
    path = write_audio(name, SOUND)
    for is_cut_short in (False, True):
        (recording := Recording(path)).read(16_000)
        assert recording.is_cut_short == is_cut_short
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_truncated_video_is_noticed():
    path = encode("a.mkv", SOUND, "aac", with_video=True)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    (recording := Recording(path)).read(16_000)
    assert recording.is_cut_short


@pytest.mark.parametrize("subtype", ["G721_32", "NMS_ADPCM_16"])
def test_what_ffmpeg_would_decode_as_noise_is_refused(subtype):
    soundfile.write("a.wav", SOUND, 8000, subtype)
    with pytest.raises(InputError, match="ADPCM"):
        Recording("a.wav")


def test_lossless_copies_have_one_fingerprint():
    samples = soundfile.read(write_audio("a.wav", SOUND))[0]
    paths = [Path("a.wav"), Path("b.wav"), Path("c.flac")]
    soundfile.write(paths[1], samples, 16_000, "FLOAT"), soundfile.write(paths[2], samples, 16_000, "PCM_24")
    (store := FeatureStore(FRONT_END)).add(paths)
    assert len({store.entries[path].fingerprint for path in paths}) == 1


@pytest.mark.parametrize("name", ["a.mp3", "a.flac"])
def test_a_hole_in_a_recording_is_noticed(name):
    content = write_audio(name, SOUND).read_bytes()
    Path(name).write_bytes(content[:20_000] + bytes(30_000) + content[50_000:])
    (recording := Recording(name)).read(16_000)
    assert recording.is_cut_short


def test_a_file_makes_the_decoder_open_nothing_else():
    write_audio("secret.wav", SOUND)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:20\n#EXTINF:20,\n{}\n#EXT-X-ENDLIST\n"
        for text in ("ffconcat version 1.0\nfile secret.wav\n", playlist.format("secret.wav"), playlist.format(url)):
            for name in ("a.wav", "a.m3u8"):
                with pytest.raises(InputError, match="unknown format"):
                    Recording(write(name, text))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert_whole(Path("secret.wav").rename("concat:a.wav|b.wav"))


def test_a_named_pipe_is_refused():
    os.mkfifo("a.wav")
    with pytest.raises(InputError, match="not a plain file"):
        Recording("a.wav")


def test_what_might_hold_sound_is_named(caplog):
    for name in ("a.wav", "a.txt", "._a.wav", ".DS_Store", "night.w4v", ".old/b.wav", "no_suffix"):
        write(f"in/{name}", "")
    report_passed_over("in")
    assert "(1): in/.old/b.wav." in caplog.text and "(2): in/night.w4v, in/no_suffix." in caplog.text


def spectra(samples, channel=None):
    return torch.cat(list(LogMel(FRONT_END).stream(Waveform(samples, 16_000, channel).blocks(16_000))))


@pytest.mark.parametrize("seconds", [0.6, 20])
@pytest.mark.parametrize("others", [[(-1, 0)], [(1, 16)], [(1, 3)], [(1, 50)], [(1, 0), (-1, 0), (-1, 0)]])
def test_channels_that_cancel_keep_the_sound(others, seconds):
    mono = beeps(seconds, [(0.1, 1)], hertz=500)
    channels = np.stack([mono, *(sign * np.roll(mono, delay) for sign, delay in others)], 1)
    assert (spectra(channels) - spectra(mono))[1:-1].abs().mean() < 0.2


@pytest.mark.parametrize("second", [0.5 * SOUND, 0 * SOUND, beeps(20, [(17, 18)], seed=1), beeps(20, seed=1)])
def test_other_channels_are_averaged(second):
    torch.testing.assert_close(spectra(np.stack([SOUND, second], 1)), spectra((SOUND + second) / 2), atol=1e-3, rtol=0)
