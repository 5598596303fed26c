"""Where a window holds nothing to hear: padding, digital silence, and noise far fainter than any training sound.

Features are decibels, (batch, spectra, bands). Shapes never depend on values, so the rules export to ONNX.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from sedfbda.models.log_mel import SILENCE_DB, decibels, magnitude
from sedfbda.models.settings import FrontEnd

MAX_SILENT_DB = SILENCE_DB + 0.1
PAUSE_FRAMES = 7  # a shorter silence is a pause within a sound, and is left to the network
SPILL_DB = 8.0  # beside silence, a spectrum this far below its neighbours holds only their spill
# The levels from here on are in decibels below the faintest training sounds, unless named otherwise.
FAR_FAINTER_DB, STEADY_DB = 15.0, 1.0  # steady noise keeps the middle half of its frames' levels within this range
VERY_FAR_FAINTER_DB, NEARLY_STEADY_DB = 28.0, 3.0  # for a window that is this faint throughout, as with a low rumble
DITHER_DB, DITHER_BELOW_PEAK_DB = 40.0, 45.0
INAUDIBLE_DB = 65.0  # noise below one bit, which comes and goes and so is not steady
STANDS_OUT_DB = 3.0  # above the noise
CLICK_FRAMES = 3  # a shorter rise is a flicker of the noise, or the step at a recording's edge


def is_silent(features: Tensor) -> Tensor:
    """(..., bands) -> boolean (...), true for padding and digital silence."""
    return features.amax(-1) < MAX_SILENT_DB


def loudness_unless_silent(features: Tensor) -> Tensor:
    """(..., bands) -> (...): each spectrum's mean. Silence is infinite, so that it is never the quietest."""
    return features.mean(-1).masked_fill(is_silent(features), torch.inf)


def keeping_silence(changed: Tensor, original: Tensor) -> Tensor:
    """`changed`, but silent where `original` is."""
    return changed.masked_fill(is_silent(original)[..., None], SILENCE_DB)


def sounding_spectra(features: Tensor, front_end: FrontEnd) -> Tensor:
    """Boolean (batch, spectra), false in silence and where a transform only spills over its edge into a sound."""
    peaks = features.amax(-1, keepdim=True)
    silent, reach = is_silent(peaks), 2 * (front_end.n_fft // 2 // front_end.hop) + 1
    beside_silence = _running_max(silent.float(), reach) > 0
    below_neighbours = peaks[..., 0] < _running_max(peaks[..., 0], reach) - SPILL_DB
    return ~(silent | (beside_silence & below_neighbours))


def present_frames(sounding: Tensor, hops_per_frame: int) -> Tensor:
    """Boolean (batch, spectra) -> (batch, frames), false in silences too long to be a pause."""
    frames = F.max_pool1d(sounding[:, None].float(), hops_per_frame)[:, 0]
    return _running_min(_running_max(frames, PAUSE_FRAMES), PAUSE_FRAMES) > 0


def fill_silence(features: Tensor, sounding: Tensor, present: Tensor) -> Tensor:
    """Give a network only what it knows from ordinary recordings.

    A pause gets each band's quietest value, and a longer silence the rest of the window, over and over.
    `sounding` and `present` are boolean (batch, spectra).
    """
    quietest = features.where(sounding[..., None], features.amax(1, keepdim=True)).amin(1, keepdim=True)
    return repeat_present(torch.maximum(features, quietest), present)


def repeat_present(features: Tensor, present: Tensor) -> Tensor:
    """Where (batch, time, channels) is not `present`, boolean (batch, time), it gets the rest over and over."""
    absent = (~present).long()
    position = torch.arange(present.shape[1], device=present.device)
    present_first = (position + absent * present.shape[1]).argsort(1)
    # The first spectrum straddles the sound's start, and would click each time, so it is not repeated.
    turn = 1 + (absent.cumsum(1) - absent) % (present.sum(1, keepdim=True) - 1).clamp_min(1)
    origin = position.where(present, present_first.gather(1, turn))
    return features.gather(1, origin[..., None].expand_as(features))


def levels(features: Tensor) -> Tensor:
    """Each spectrum's level in decibels: (..., bands) -> (...)."""
    return decibels(magnitude(features).sum(-1))


def without_dither(features: Tensor, faintest_db: float | None) -> Tensor:
    """Silence is often saved with dither, or as a constant. What lies that far below all sounds becomes silence."""
    if faintest_db is None:
        return features
    level = levels(features)
    floor = (level.amax(1, keepdim=True) - DITHER_BELOW_PEAK_DB).clamp_max(faintest_db - DITHER_DB)
    return features.masked_fill((level < floor)[..., None], SILENCE_DB)


def may_hold_silence(features: Tensor, faintest_db: float | None) -> bool:
    """A quick test. If it is false, no spectrum is silent, with or without its dither."""
    peaks = features.amax(-1)
    lowest_peak = float(peaks.amin())
    if lowest_peak < MAX_SILENT_DB:
        return True
    if faintest_db is None or lowest_peak >= (floor := faintest_db - DITHER_DB):
        return False
    return bool((levels(features[peaks < floor]) < floor).any())  # a level is never below its peak band


def faint_noise_frames(features: Tensor, hops_per_frame: int, faintest_db: float) -> Tensor:
    """Boolean (batch, frames): steady noise far below `faintest_db`, with nothing standing out from it."""
    level = F.max_pool1d(levels(features)[:, None], hops_per_frame)[:, 0]
    ordered, frames = level.sort(1).values, level.shape[1]
    low, high = ordered[:, frames // 4, None], ordered[:, 3 * frames // 4, None]
    loudest_nearby = _running_max(_running_min(level, CLICK_FRAMES), PAUSE_FRAMES)
    is_very_faint = loudest_nearby.amax(1, keepdim=True) < faintest_db - VERY_FAR_FAINTER_DB
    is_steady = high - low < torch.where(is_very_faint, NEARLY_STEADY_DB, STEADY_DB)
    is_faint = level < faintest_db - FAR_FAINTER_DB
    is_noise = is_steady & is_faint & (loudest_nearby < high + STANDS_OUT_DB)
    return is_noise | (level < faintest_db - INAUDIBLE_DB)


def _running_max(values: Tensor, size: int) -> Tensor:
    return F.max_pool1d(values[:, None], size, 1, size // 2)[:, 0]


def _running_min(values: Tensor, size: int) -> Tensor:
    return -_running_max(-values, size)
