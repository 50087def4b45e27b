"""The wall time that `auto`'s probes add to the same traces.

    python benchmarks/probes.py math150.jsonl --rows 24
    python benchmarks/probes.py math150.jsonl --rows 1 --tokens 2048

No trace is stopped. Each side has an engine of its own, and reads its prompts once before the
clock starts, so that neither finds more in a cache than the other.

One trace alone would differ between the sides, since a probe changes how its steps are rounded.
So there the figure is the time that it waits for probes, which is the most that they can add.
"""

import argparse
import json
import math
import time

from upturn import Corrector
from upturn.core.config import THINKING_REASONER
from upturn.core.progress import log_to_stderr
from upturn.engines.protocol import generate
from upturn.lab.questions.reading import read_questions
from upturn.strategies.until_sure import UntilSure


def timed(threshold, questions, args):
    settings = {"engine": args.engine, "precision": args.precision, "short_answer": True}
    strategy, waits = UntilSure(threshold, args.tokens), []

    def thinking_only(episode):
        """With no reply after the budget, which would dilute the probes' share."""
        open_probe = episode.open_probe

        def timed_probe(trace):
            started, probe = time.perf_counter(), open_probe(trace)
            waits.append(time.perf_counter() - started)
            return probe

        episode.wind_up, episode.open_probe = lambda trace, _: trace, timed_probe
        return strategy(episode)

    with Corrector.for_model(args.model, thinking_only, **settings) as corrector:
        reasoner, engine = (
            corrector.following({"max_tokens": 1}).backend.reasoner,
            corrector.backend.engine,
        )
        generate(engine, [reasoner.request(reasoner.prompt_ids(text), [0]) for text in questions])
        started, read = time.perf_counter(), getattr(engine, "read_tokens", None)
        responses = corrector.ask_many(questions)
        return {
            "seconds": time.perf_counter() - started,
            "probe_seconds": sum(waits),
            "trace_tokens": sum(r.usage.generated_tokens - r.usage.probe_tokens for r in responses),
            "read_tokens": read and engine.read_tokens - read,
            "probes": sum(len(each.probes) for each in responses),
            "probe_tokens": sum(each.usage.probe_tokens for each in responses),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--precision")
    parser.add_argument("--model", default=THINKING_REASONER)
    parser.add_argument("--engine", default="auto")
    args = parser.parse_args()
    log_to_stderr()

    questions = [each.text for each in read_questions(args.data).questions[: args.rows]]
    probed = timed(math.inf, questions, args)
    if args.rows == 1:
        plain, ratio = None, probed["seconds"] / (probed["seconds"] - probed["probe_seconds"])
    else:
        plain = timed(None, questions, args)
        with_probes, without = (side["seconds"] / side["trace_tokens"] for side in (probed, plain))
        ratio = with_probes / without
    print(json.dumps({"probed": probed, "plain": plain, "added_share": ratio - 1}))


if __name__ == "__main__":
    main()
