"""Finding recordings, and reading them in blocks at a given rate."""

from sedfbda.audio.finding import clip_id, find_recordings, visible_files
from sedfbda.audio.recording import Recording
from sedfbda.audio.samples import Waveform

__all__ = ["Recording", "Waveform", "clip_id", "find_recordings", "visible_files"]
