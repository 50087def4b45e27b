"""The time and memory of our own code, as questions and traces grow tenfold.

    python benchmarks/scaling.py

The engine is scripted and the encoder gives random features, so neither adds to the time.
Each size runs in a fresh process, three times.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import tiny
from support.scripted import ScriptedEngine, one_cut_rescues, sums

from upturn.engines.encoder import SUMMARIES, Encoder
from upturn.experiment import workflow
from upturn.report.markdown import table

SIZES = [(50, 1), (500, 1), (5000, 1), (50, 50), (50, 500)]  # questions, and filler paragraphs


def measure(questions, paragraphs):
    def script(prompt, rng):
        filler = "" if "Resolve" in prompt else "Some more thinking.\n\n" * paragraphs
        return filler + one_cut_rescues(prompt[:40] + prompt[-120:], rng)

    def random_features(self, prompt_ids, responses):
        rng = np.random.default_rng(0)
        return [
            rng.random((len(lengths) + len(SUMMARIES), self.width), "f") for _, lengths in responses
        ]

    Encoder.read = random_features
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["UPTURN_CACHE"] = str(folder / "cache")
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, sums(questions + 4))))
        engine = ScriptedEngine(script)
        engine.requests = engine.generated = _Forgetful()
        config = {
            "data": folder / "data.jsonl",
            "model": tiny.save_model(folder / "model", max_position_embeddings=16384),
            "output": folder / "run",
            "train_examples": questions // 2,
            "calibration_examples": 4,
            "eval_examples": questions // 2,
            "max_tokens": 16000,
            "steps": 2,
        }
        started = time.perf_counter()
        workflow.execute("run", config, engine)
        return time.perf_counter() - started, resource.getrusage(
            resource.RUSAGE_SELF
        ).ru_maxrss / 1e3


class _Forgetful(list):
    def append(self, item):
        pass


if __name__ == "__main__":
    rows = []
    for questions, paragraphs in SIZES:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            seconds, memory = zip(
                *(pool.apply(measure, [questions, paragraphs]) for _ in range(3)), strict=True
            )
        rows.append(
            [
                questions,
                20 * paragraphs + 45,
                f"{min(seconds):.1f} to {max(seconds):.1f}",
                f"{max(memory):.0f}",
            ]
        )
    print(table(["Questions", "Tokens a trace", "Seconds", "Peak MB"], rows))
