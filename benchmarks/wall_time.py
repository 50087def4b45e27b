"""How long each strategy takes to answer the same questions, all asked at once.

    python benchmarks/wall_time.py math-test.jsonl --questions 32 auto force

The first strategy is compared with each of the others. Each gets a new engine and no store, so it
reuses nothing of theirs. Loading is not timed.
"""

import argparse
import json
import math
import time
from statistics import fmean

from upturn import Corrector
from upturn.common.parallel import parallel_map
from upturn.config import own_settings
from upturn.evaluation.statistics import mean_interval, ratio_interval
from upturn.tasks.questions import in_fixed_order, read_questions


def timed(heads, strategy, questions):
    """For each question, the seconds until its answer, its tokens, and whether it was right."""
    name, settings = own_settings(strategy)
    with Corrector.from_pretrained(
        heads, strategy=name, store=False, short_answer=True, **settings
    ) as corrector:
        corrector.asked_for("thinking_off").ask("What is 1 + 1?")  # loads the engine
        start = time.perf_counter()

        def answer(question):
            return corrector.ask(question.text), time.perf_counter() - start

        answers = list(parallel_map(answer, questions, len(questions)))
        return {
            "seconds": [round(seconds, 1) for _, seconds in answers],
            "tokens": [response.usage.generated_tokens for response, _ in answers],
            "right": [
                corrector.models.verifier(response.answer, question.gold)
                for (response, _), question in zip(answers, questions, strict=True)
            ],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("strategies", nargs="+")
    parser.add_argument("--heads", default="thinking")
    parser.add_argument("--questions", type=int, default=32, help="picked by their hashes")
    args = parser.parse_args()
    questions = in_fixed_order(read_questions(args.data).questions)[: args.questions]

    first = None
    for strategy in args.strategies:
        run = timed(args.heads, strategy, questions)
        figures = {
            "strategy": strategy,
            "accuracy": fmean(run["right"]),
            "tokens_per_answer": fmean(run["tokens"]),
            "seconds_for_all": max(run["seconds"]),
            "mean_wait": mean_interval(run["seconds"], (0, math.inf)),
        }
        if first:
            figures["first_over_this"] = {
                key: ratio_interval(first[key], run[key]) for key in ("seconds", "tokens")
            }
        first = first or run
        print(json.dumps({**figures, **run}), flush=True)


if __name__ == "__main__":
    main()
