"""Whether `auto`'s probes tell a sum, in any language, from a request with no short answer.

    python benchmarks/ordinary.py ordinary.jsonl requests/ --archive results/ordinary/samples.jsonl

`ordinary.jsonl` has a `prompt` on each line. `requests/` holds `ifeval.jsonl`, `mt_bench.jsonl` and
`humaneval.jsonl.gz`, from which 40 are picked by their hashes. `--replies FILE` keeps each to read.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from rescue import lines

from upturn import Corrector
from upturn.core.config import THINKING_REASONER
from upturn.core.hashing import digest
from upturn.core.progress import log_to_stderr

# MT-Bench's other categories have questions with a short answer, and so has this kind of IFEval's.
OPEN_ENDED = ("writing", "roleplay", "humanities")
YES_OR_NO = "detectable_format:constrained_response"
THINKING_BUDGET = 4096


def requests(ordinary, folder):
    """(set, text, gold answer)"""
    chats = [row for row in lines(folder / "mt_bench.jsonl") if row["category"] in OPEN_ENDED]
    tasks = [r for r in lines(folder / "ifeval.jsonl") if YES_OR_NO not in r["instruction_id_list"]]
    public = {
        "IFEval": (15, [row["prompt"] for row in tasks]),
        "MT-Bench": (15, [row["turns"][0] for row in chats]),
        "HumanEval": (10, [row["prompt"] for row in lines(folder / "humaneval.jsonl.gz")]),
    }
    problems = lines(Path(__file__).with_name("word_problems.jsonl"))
    return [
        *((n, t, None) for n, (k, texts) in public.items() for t in sorted(texts, key=digest)[:k]),
        *(("Ordinary", row["prompt"], None) for row in lines(ordinary)),
        *(("Word problems", row["question"], row["answer"]) for row in problems),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ordinary", type=Path)
    parser.add_argument("requests", type=Path)
    parser.add_argument("--archive", type=Path)
    parser.add_argument("--replies", type=Path)
    args = parser.parse_args()
    log_to_stderr()

    asked = requests(args.ordinary, args.requests)
    settings = {"thinking_budget": THINKING_BUDGET, "archive": args.archive}
    with Corrector.for_model(THINKING_REASONER, **settings) as corrector:
        responses = corrector.ask_many([text for _, text, _ in asked])
        counts = {name: Counter() for name, _, _ in asked}
        for (name, _, gold), response in zip(asked, responses, strict=True):
            counts[name].update(
                [response.reason],
                requests=1,
                probed=int(bool(response.probes)),
                replied=int(bool(response.text.partition("</think>")[2].strip())),
                tokens=response.usage.generated_tokens,
                probe_tokens=response.usage.probe_tokens,
            )
            if gold:
                counts[name]["right"] += corrector.backend.verifier(response.answer, gold)
    for name, own in counts.items():
        print(json.dumps({"set": name, **own}))
    if args.replies:
        args.replies.write_text("".join(json.dumps(each.to_dict()) + "\n" for each in responses))


if __name__ == "__main__":
    main()
