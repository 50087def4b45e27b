"""The wall time that a probe every 160 tokens adds to the same traces.

    python benchmarks/probes.py math150.jsonl --rows 48
    python benchmarks/probes.py math150.jsonl --rows 4 --engine http://127.0.0.1:8080

No trace is stopped. Each side has an engine of its own, and reads its prompts once before the
clock starts, so that neither finds more in a cache than the other.
"""

import argparse
import json
import time

from upturn import Corrector, Decision
from upturn.core.config import THINKING_REASONER
from upturn.core.progress import log_to_stderr
from upturn.engines.protocol import generate
from upturn.lab.questions.reading import read_questions


def plain(episode):
    return Decision(episode.draft().finish())


def probed(episode):
    writing = episode.draft()
    for trace in writing.checkpoints(160):
        episode.probe(trace)
    return Decision(writing.finish())


def timed(strategy, questions, args):
    settings = {"engine": args.engine, "max_tokens": args.tokens, "short_answer": True}
    with Corrector.for_model(args.model, strategy, store=False, **settings) as corrector:
        reasoner = corrector.following({"max_tokens": 1}, 0).backend.reasoner
        prompts = [reasoner.request(reasoner.prompt_ids(text), [0]) for text in questions]
        generate(corrector.backend.engine, prompts)
        started = time.perf_counter()
        responses = corrector.ask_many(questions)
        return {
            "seconds": time.perf_counter() - started,
            "trace_tokens": sum(len(each.original_ids) for each in responses),
            "probes": sum(len(each.probes) for each in responses),
            "probe_tokens": sum(each.usage.probe_tokens for each in responses),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--tokens", type=int, default=330)
    parser.add_argument("--model", default=THINKING_REASONER)
    parser.add_argument("--engine", default="auto")
    args = parser.parse_args()
    log_to_stderr()

    questions = [each.text for each in read_questions(args.data).questions[: args.rows]]
    sides = {strategy.__name__: timed(strategy, questions, args) for strategy in (probed, plain)}
    with_probes, without = (side["seconds"] / side["trace_tokens"] for side in sides.values())
    print(json.dumps({**sides, "added_share": with_probes / without - 1}))


if __name__ == "__main__":
    main()
