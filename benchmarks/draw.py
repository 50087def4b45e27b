"""Draws a long evaluation's samples into its archive, in the order that is cheapest on a CPU.

    python benchmarks/draw.py results/math500/replication.toml math-replication.jsonl

`upturn eval` then finds them all stored. It would itself start every question at once, and probe
each trace only when that had ended, by which time the KV cache has dropped it. Here a few questions
run at once, and base comes last. Ctrl-C keeps the running traces, and the same command goes on.
"""

import argparse
import os
import signal
from pathlib import Path

from upturn import Config, Corrector
from upturn.core.config import read_settings
from upturn.core.parallel import parallel_map
from upturn.core.progress import log_to_stderr
from upturn.lab.runs.plan import make_plan
from upturn.strategies.single import Single


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("test_data")
    parser.add_argument("--at-once", type=int, default=36, help="questions")
    args = parser.parse_args()
    log_to_stderr()
    config = Config.checked({**read_settings(args.config), "test_data": args.test_data})
    plan, running = make_plan("eval", config), set()

    def draw(question):
        for name, strategy in {**plan.strategies, "base": Single()}.items():
            corrector = Corrector(plan.backend.following(plan.recipe_of(name)), strategy)
            corrector.short_answer = True
            running.add(
                episode := corrector.episode(corrector.backend.reasoner.prompt(question.text))
            )
            corrector.respond(episode)
            running.remove(episode)
        print(f"{question.id} is drawn; {plan.backend.meter.new_tokens:,} new tokens.", flush=True)

    def keep_and_leave(*_):
        for writing in [writing for episode in running.copy() for writing in episode.writings]:
            if not (writing.trace or writing.stream.request.urgent):
                writing.stream.stop(writing.stream.written)
        os._exit(130)

    with plan.backend.connect():
        signal.signal(signal.SIGINT, keep_and_leave)
        list(parallel_map(draw, plan.evaluation, args.at_once))


if __name__ == "__main__":
    main()
