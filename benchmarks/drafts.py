"""Drafts of the thinking study, with their probes, into an archive that can be committed.

    python benchmarks/drafts.py math150.jsonl --archive results/math500/drafts.jsonl

For each question in the file's order it writes one trace that thinks and one that does not, and
probes at every checkpoint while the trace's keys are cached. Run it again, anywhere, to go on.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

from upturn import Corrector, Decision
from upturn.common.progress import log_to_stderr
from upturn.config import PRESETS
from upturn.tasks.questions import read_questions


def everything(episode):
    thinking, direct = episode.draft(), episode.draft(thinking=False)
    for trace in thinking.checkpoints():
        episode.probe(trace)
    episode.answered(direct.finish())
    return Decision(episode.answered(thinking.finish()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--archive", required=True)
    parser.add_argument("--model", default=PRESETS["thinking"]["model"])
    parser.add_argument("--max-tokens", type=int, default=3072)
    parser.add_argument("--engine", default="auto")
    parser.add_argument(
        "--at-once", type=int, default=24, help="questions; a kill loses their work"
    )
    settings = vars(parser.parse_args())
    log_to_stderr()

    questions, at_once = read_questions(settings.pop("data")).questions, settings.pop("at_once")
    for name in ("prompt_suffix", "extractor", "temperature", "top_k", "top_p"):
        settings[name] = PRESETS["thinking"][name]
    with (
        ThreadPoolExecutor(at_once) as pool,
        Corrector.for_model(strategy=everything, short_answer=True, **settings) as corrector,
    ):
        for row, response in enumerate(pool.map(corrector.ask, [q.text for q in questions]), 1):
            endings = ", ".join(f"{each.tokens} {each.ending}" for each in response.candidates)
            print(f"row {row}: {endings}; {len(response.probes)} probes", flush=True)


if __name__ == "__main__":
    main()
