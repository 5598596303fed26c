"""The documented Python calls that `benchmarks.waits` times.

It runs as a script under any release, so it imports only the public API. Its argument is a JSON list of calls, each
a name and its paths. It prints each call's wall and CPU seconds as JSON.
"""

import json
import sys
import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import soundfile

import sedfbda

SHORT_SCHEDULE = {"data.steps_per_epoch": 2, "trainer.max_epochs": 1, "adapt.trainer.max_epochs": 1}
BLOCK_SECONDS = 0.1


def load_detector(model):
    detector = sedfbda.Detector.load(model)
    detector.warm_up()
    return detector


def prepare_detect(paper_model, recording):
    return partial(load_detector(paper_model), recording)


def prepare_scores(paper_model, recording):
    return partial(load_detector(paper_model).scores, *soundfile.read(recording, dtype="float32"))


def prepare_score_each(run_directory, corpus):
    detector = load_detector(run_directory)
    paths = sorted(Path(corpus).rglob("*.wav"))[::5]
    return lambda: list(detector.score_each(paths))


def prepare_stream(paper_model, stream_recording):
    samples, sample_rate = soundfile.read(stream_recording, dtype="float32")
    stream = load_detector(paper_model).stream(sample_rate)
    block_size = round(BLOCK_SECONDS * sample_rate)

    def push_blocks():
        for start in range(0, len(samples), block_size):
            stream.push(samples[start : start + block_size])
        stream.flush()

    return push_blocks


def prepare_suggest(run_directory, recording):
    return partial(sedfbda.suggest, run_directory, recording, "round")


def prepare_fit(corpus, cache_directory):
    data_settings = {"data.root": corpus, "data.cache_dir": cache_directory}
    return partial(sedfbda.fit, "best.yaml", "cpu.yaml", SHORT_SCHEDULE, data_settings)


# Each function takes paths, does the untimed set-up and returns the call to time.
CALLS = {
    "detect": prepare_detect,
    "scores": prepare_scores,
    "score_each": prepare_score_each,
    "stream": prepare_stream,
    "suggest": prepare_suggest,
    "fit": prepare_fit,
}


def time_call(name, paths):
    call = CALLS[name](**paths)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        call()
        return time.perf_counter() - wall_start, time.process_time() - cpu_start


if __name__ == "__main__":
    timings = [time_call(name, paths) for name, paths in json.loads(sys.argv[1])]
    print(f"\n{json.dumps(timings)}")
