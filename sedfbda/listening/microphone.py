"""Sound devices, through PortAudio."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from sedfbda.errors import InputError, first_few
from sedfbda.listening.feed import Feed, Gap, with_lost_time

BLOCK_SECONDS = 0.025


class Microphone(Feed):
    """`device` is a number or a part of a name. It records only while it is read."""

    is_live = True

    def __init__(self, device: str | None, channel: int | None = None, time_expansion: float | None = None) -> None:
        self.time_expansion = time_expansion
        self._library = library = _sounddevice()
        self._device = int(device) if device and device.isdecimal() else device
        try:
            facts = library.query_devices(self._device, "input")
        except ValueError, library.PortAudioError:
            inputs = [f"{one['index']} ({one['name']})" for one in library.query_devices() if one["max_input_channels"]]
            fault = f"{device!r} is neither a file nor exactly one input device" if device else "There is no microphone"
            raise InputError(f"{fault}. The devices are: {first_few(inputs, 20) or 'none'}") from None
        self.name, self.rate = facts["name"], round(facts["default_samplerate"])
        self._channels = min(facts["max_input_channels"], max(2, channel or 0))

    def __iter__(self) -> Iterator[np.ndarray | Gap]:
        return with_lost_time(self._recorded(), self.rate)

    def _recorded(self) -> Iterator[np.ndarray | Gap]:
        settings = {"device": self._device, "channels": self._channels, "dtype": "float32", "latency": "high"}
        try:
            with self._library.InputStream(self.rate, **settings) as stream:
                heard_at = time.monotonic()
                while True:
                    block, has_overflowed = stream.read(round(BLOCK_SECONDS * self.rate))
                    if has_overflowed:
                        waiting = (len(block) + stream.read_available) / self.rate
                        yield Gap(max(0.0, time.monotonic() - heard_at - waiting), "the device's buffer overflowed")
                    heard_at = time.monotonic() - stream.read_available / self.rate
                    yield block
        except self._library.PortAudioError as error:
            raise InputError(
                f"{self.name} cannot be recorded: {error.args[0]}. Check its cable and permissions."
            ) from None


def _sounddevice() -> Any:
    try:
        import sounddevice
    except ImportError:
        raise InputError('A microphone needs the `listen` extra. In a clone: pip install ".[listen]"') from None
    except OSError:
        raise InputError("A microphone needs PortAudio. On Debian and Ubuntu: apt install libportaudio2") from None
    return sounddevice
