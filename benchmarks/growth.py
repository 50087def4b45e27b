"""How upturn's own time grows with a table, candidates, probes and a passed-through body.

    python benchmarks/growth.py

The model is scripted, so it takes almost no time itself. Each size is timed three times.
"""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import httpx

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import thinker, tiny
from support.live import serving
from support.servers import Double
from test_replay import invented, saved

from upturn import Corrector
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.table import read_tables
from upturn.strategies.auto import Auto

QUESTION = "What is 35 + 7?"


def report(what, size, work):
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        seconds.append(round(time.perf_counter() - started, 3))
    print(json.dumps({what: size, "seconds": sorted(seconds)}), flush=True)


def replay(path):
    Replay(read_tables([path]), orders=8).outcome(lambda _: Auto(token_price=0.005))


def main(folder):
    model = tiny.save_model(folder, tokenizer=thinker.TOKENIZER, max_position_embeddings=2**17)
    opened = partial(Corrector.for_model, model, store=False)
    for rows in (300, 3000):
        report("rows", rows, partial(replay, saved(folder / "t.jsonl", invented(rows, 64))))
    for samples in (100, 1000):
        with opened("vote", engine=thinker.Thinker(steps=2), samples=samples) as corrector:
            report("candidates", samples, partial(corrector.ask, QUESTION))
    for tokens, every in ((3200, 160), (3200, 16), (32_000, 160)):
        engine = thinker.Thinker(steps=tokens // len(thinker.STEP), sure_after=10**6)
        settings = {"engine": engine, "max_tokens": 2 * tokens, "probe_every": every}
        with opened("confident_answer", **settings) as corrector:
            report("tokens and probes", [tokens, tokens // every], partial(corrector.ask, QUESTION))
    for tokens in (3200, 32_000):
        steps = tokens // len(thinker.encode(thinker.STEP))
        with opened(engine=thinker.Thinker(steps, 10**6, varied=True)) as corrector:
            report("tokens of auto", tokens, partial(corrector.ask, QUESTION))
    with (
        Double("vllm", thinker.Thinker()) as upstream,
        serving(opened(engine=upstream.url)) as ours,
    ):
        for megabytes in (6, 60):
            body = json.dumps({"input": "x" * megabytes * 10**6})
            post = partial(httpx.post, f"{ours.base_url}embeddings", content=body, timeout=60)
            report("megabytes", megabytes, lambda post=post: post().raise_for_status())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
