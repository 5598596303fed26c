"""Speed and memory, through the command line and through Python. Run it on a quiet Linux machine.

    python -m benchmarks.speed [steps] [scaling] [detect] [suggest] [encoders] [metrics]

Steps are compared with `yardstick.py`, which computes the same network the official recipe's way.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from benchmarks import made_up, yardstick
from benchmarks.made_up import CLASSES, CLIPS, corpus
from benchmarks.measuring import command, in_fresh_process, seconds, show
from benchmarks.timer import StepTimer
from sedfbda import Detector, fit, keep_freed_memory
from sedfbda.audio import Recording
from sedfbda.decoding import Boxes, Decoder, Median
from sedfbda.inference.export import export_onnx
from sedfbda.metrics import official
from sedfbda.metrics.event_f1 import event_counts
from sedfbda.metrics.tuning import tune
from sedfbda.models import EncoderSettings, SEDNetwork, save_model
from sedfbda.models.windows import DEFAULT_OVERLAP

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUNDS = 3
# A barely trained network finds few inactive frames. These settings give the plan the yardstick's 350.
YARDSTICKS_PLANS = {"adapt.model.transport": {"inactive_below": 1, "max_inactive_frames": 350}}


def timed_fit(root, recipe, settings):
    """Each stage's `StepTimer` results, for the paper's model at batch 24."""
    keep_freed_memory(training=True)
    timer = StepTimer()
    one_epoch = {"max_epochs": 1, "callbacks+": [timer]}
    with tempfile.TemporaryDirectory() as folder:
        short = {
            "data": {"root": root, "steps_per_epoch": 200 if DEVICE == "cuda" else 12},
            "trainer": {**one_epoch, "devices": 1, "default_root_dir": folder, "enable_progress_bar": False},
            "adapt.trainer": one_epoch,
        }
        fit(recipe, short, settings)
    return timer.results


def timed_inference():
    keep_freed_memory()
    clips, detector = 0.1 * torch.randn(24, 160_000), Detector([SEDNetwork(CLASSES)], device=DEVICE)
    return 1000 * seconds(lambda: list(detector.score_each(clips, 16_000)), 21)


def measure_round(root):
    """For each job, the yardstick's milliseconds and ours, measured one after the other."""

    def time_yardstick(job):
        return in_fresh_process(partial(yardstick.measure, repeats=2), [job])[f"{job}_ms"]

    mean_teacher_ms = time_yardstick("mean_teacher")
    stages = in_fresh_process(timed_fit, root, "fb_da", YARDSTICKS_PLANS)
    return {
        "mean_teacher": (mean_teacher_ms, stages["mean_teacher"]["step_ms"]),
        "adaptation": (time_yardstick("adaptation"), stages["adaptation"]["step_ms"]),
        "inference": (time_yardstick("inference"), in_fresh_process(timed_inference)),
    }


def show_rounds(title, rounds):
    """Medians over `rounds`, each of which maps a job to the yardstick's milliseconds and ours."""
    rows = []
    for job in rounds[0]:
        times = np.array([one_round[job] for one_round in rounds])
        ratios = times[:, 0] / times[:, 1]
        rows.append([job, *np.median(times, 0), np.median(ratios), ratios.min(), ratios.max()])
    show(title, ["Job", "Yardstick, ms", "Ours, ms", "Median ratio", "Lowest", "Highest"], rows)


def steps(folder):
    """The two sides alternate, since a shared machine's speed drifts."""
    root = corpus(folder)
    show_rounds(f"Batch 24 on {DEVICE}", [measure_round(root) for _ in range(ROUNDS)])


def scaling(folder):
    rows = []
    for times in (1, 10):
        root, cache = corpus(folder, times), folder / f"scaling{times}"
        cold, warm = (command("check", root, "--data.cache_dir", cache)[0] for _ in range(2))
        timed = in_fresh_process(timed_fit, root, "fb", {"data.cache_dir": cache})["mean_teacher"]
        validation = times * CLIPS["validation"], timed["validation_s"]
        rows.append([times * sum(CLIPS.values()), cold, warm, timed["step_ms"], *validation, timed["anonymous_mb"]])
    headers = [
        "Clips",
        "First check, s",
        "Second, s",
        "Step, ms",
        "Validation clips",
        "Validation, s",
        "Unreclaimable MB",
    ]
    show("Corpus size", headers, rows)


def onnx_runtime_seconds(model, path):
    """To read the file and score the windows that `Detector` does. It neither joins nor decodes their scores."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session, size = onnxruntime.InferenceSession(model), 160_000

    def work():
        sound = Recording(path).read(16_000)
        for starts in batched(range(0, len(sound) - size, round(size * (1 - DEFAULT_OVERLAP))), 12, strict=False):
            session.run(None, {"waveform": np.stack([sound[start : start + size] for start in starts])})

    return seconds(work)


def detect(folder):
    keep_freed_memory()
    model, exported, network = folder / "model.safetensors", folder / "model.onnx", made_up.quiet_network()
    save_model(model, network)
    export_onnx(exported, network, Decoder.uniform(CLASSES))
    detector, rows = Detector.load(model, device=DEVICE), []
    detector(made_up.noise_file(folder / "clip.wav", 10))  # loads the kernels
    for length in (10, 12 * 60, 2 * 3600):
        path = made_up.noise_file(folder / "long.wav", length)
        _, peak = command("detect", model, path, "--device", DEVICE)
        peer = in_fresh_process(onnx_runtime_seconds, exported, path) if length > 10 else None
        rows.append([length, seconds(lambda path=path: detector(path)), peer, peak])
    show("One 48 kHz file", ["Seconds of audio", "Detector, s", "ONNX Runtime, s", "The command's peak MB"], rows)


def suggest(folder):
    """It writes 12 GB of audio."""
    rows, files, run = [], [], folder / "run"
    one_step = {"trainer.max_steps": 1, "adapt.model": None, "trainer.default_root_dir": run}
    fit("best.yaml", "cpu.yaml", {"data.root": corpus(folder)}, one_step)
    for hours in (1, 10, 100):
        files += [made_up.hour_of_beeps(folder / f"{hour}.wav", hour) for hour in range(len(files), hours)]
        rows.append([hours, *command("suggest", run, *files, "--output", folder / f"{hours}h" / "round")])
    show("`suggest` with `cpu.yaml`'s network", ["Hours of audio", "Seconds", "Peak MB"], rows)


def encoders(folder):
    """It fetches them from the hub."""
    keep_freed_memory()
    rows, model = [], folder / "model.safetensors"
    clip, long_file = made_up.noise_file(folder / "clip.wav", 10), made_up.noise_file(folder / "long.wav", 120)
    for name in (None, "openai/whisper-tiny", "openai/whisper-base", "facebook/wav2vec2-base-960h"):
        embedder = EncoderSettings(name).embedder()
        save_model(model, made_up.quiet_network(embedder))
        detector = Detector.load(model, device=DEVICE)
        detector(clip)
        minutes_an_hour = seconds(lambda detector=detector: detector(long_file), clock=time.process_time) / 2
        stored = 2 * embedder.channels * 3600 / embedder.row_seconds / 1e6 if embedder else 0
        one_clip = command("detect", model, clip, "--device", DEVICE)
        rows.append([name, minutes_an_hour, *one_clip, stored, model.stat().st_size / 1e6])
    headers = [
        "Encoder",
        "Core-minutes an hour",
        "`detect` on a clip, s",
        "Its peak MB",
        "Stored MB an hour",
        "File MB",
    ]
    show("The paper's model with an encoder", headers, rows)


def metrics(folder):
    tune(*made_up.system(40), Boxes, "psds1")  # compile
    columns = {f"{clips} clips": metric_times(folder / f"metrics{clips}", clips) for clips in (1168, 11_680)}
    show(
        "Metrics",
        ["Job", *columns],
        [[job, *(column[job] for column in columns.values())] for job in columns["1168 clips"]],
    )


def metric_times(folder, clips):
    scores, reference = made_up.system(clips)
    files, decoder = made_up.write_system(folder, scores, reference), Decoder.uniform(CLASSES)
    smoothed, plain = decoder.smooth(scores), Decoder.uniform(CLASSES, Median(length=0))
    tuned, evaluated = (
        command("tune", *files, "--method=sebb", "--output", folder / "d.yaml"),
        command("evaluate", *files),
    )
    return {
        "Event F1 from scores, sed_scores_eval, s": seconds(lambda: official.event_f1(smoothed, reference)),
        "Event F1 from scores, fast, s": seconds(lambda: event_counts(plain(smoothed), reference), 3),
        "Tune boxes for both objectives, core-s": sum(
            seconds(lambda goal=goal: tune(scores, reference, Boxes, goal), clock=time.process_time)
            for goal in ("event_f1", "psds1")
        ),
        "`tune --method sebb`, s": tuned[0],
        "`tune`, peak MB": tuned[1],
        "`evaluate`, s": evaluated[0],
        "`evaluate`, peak MB": evaluated[1],
    }


def main():
    jobs = {job.__name__: job for job in (steps, scaling, detect, suggest, encoders, metrics)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(jobs)} (default: all)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEDFBDA_CACHE"] = folder
        for name in options.jobs or jobs:
            jobs[name](Path(folder))


if __name__ == "__main__":
    main()
