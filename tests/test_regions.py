"""Reviewed regions are the same to `fit` and to `evaluate`."""

import numpy as np
import pytest
import torch
from helpers import FRONT_END, beeps, labelled_folder, module, write, write_audio

from sedfbda.data.layout import Source
from sedfbda.events import FrameScores
from sedfbda.formats.score_tables import write_score_table
from sedfbda.inference.scoring import WindowScores
from sedfbda.metrics.pairing import ReferenceFiles


@pytest.mark.parametrize("seed", range(4))
def test_both_have_the_same_reference_and_put_frames_at_the_same_times(tmp_path, seed):
    edges = np.sort(np.random.default_rng(seed).uniform(0, 11, 6).round(3)).reshape(-1, 2).tolist()
    spans = [*edges, (11.5, 11.52), (11.99, 15)]  # shorter than a frame, and past the end
    regions = write("reviewed.tsv", "filename,onset,offset\n" + "".join(f"long.wav,{a},{b}\n" for a, b in spans))
    write_audio("held/long.wav", beeps(12, seed=9))
    write("held/long.txt", "".join(f"{k}\t{k + 0.6}\t{'' if k == 5 else 'Beep'}\n" for k in range(12)))
    data = module(labelled_folder(2, 2, (0, 1)), validation=Source("held"), reviewed=str(regions))

    # Each frame's score is its number in the whole recording.
    times = FRONT_END.frame_times(12)
    write_score_table(
        tmp_path / "scores/long.tsv", FrameScores(np.arange(len(times) - 1)[:, None] / 1000, times, ("Beep",))
    )
    expected, reference = ReferenceFiles("held", reviewed=regions).with_scores("scores")
    assert (data.reference("validation").events, data.reference("validation").durations) == (
        reference.events,
        reference.durations,
    )

    windows, firsts = WindowScores(), {clip.name: clip.first_frame for clip in data.corpus.splits["validation"].clips}
    for batch in data.val_dataloader():
        starts = torch.tensor([firsts[name] + start for name, start in zip(batch["clip"], batch["start"], strict=True)])
        windows.add(batch, (starts[:, None] + torch.arange(FRONT_END.window_frames))[..., None] / 1000)
    for name, scores in windows.join(reference.durations, ["Beep"], FRONT_END).items():
        frames = len(scores.values)  # a last frame that is mostly outside is joined to the one before
        assert scores.times[-1] == pytest.approx(expected[name].times[-1], abs=1e-5)
        np.testing.assert_allclose(scores.times[:-1], expected[name].times[:frames], atol=1e-5)
        np.testing.assert_allclose(scores.values, expected[name].values[:frames], atol=1e-5)
