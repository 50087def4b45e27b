"""Agreement with publishers' labels, for our grader and for bare Math-Verify.

    python benchmarks/grader.py FOLDER

FOLDER holds the labelled files that docs/results.md lists. Each disagreement of ours is printed.
"""

import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from math_verify import parse, verify
from scipy.stats import binomtest

from upturn.answers.extract import extract
from upturn.answers.verify import Verifier
from upturn.core.markdown import table


def rows(path):
    return map(json.loads, path.read_bytes().splitlines())


def cases(folder):
    """(source, response, gold, the publisher's label)"""
    for row in rows(folder / "gsm8k_model_solutions.jsonl"):
        gold = row["ground_truth"].rpartition("A:")[2].strip()
        for solved in (value for value in row.values() if isinstance(value, dict)):
            yield "GSM8K", solved["solution"], gold, solved["is_correct"]
    for row in rows(folder / "math_qwen_cot_8samples.jsonl"):
        for response, label in zip(row["response"], row["score"], strict=True):
            yield "MATH", response, row["gt"], label
    for row in rows(folder / "mr_math_first_error.jsonl"):
        label = row["model_output_answer_correctness"] == "correct"
        yield "MR-MATH", row["model_output"], row["ground_truth_answer"], label
    for path in sorted(folder.glob("aime25/*.jsonl")):
        for row in rows(path):
            yield "AIME 2025", row["completion"], str(row["answer"]), row["is_correct"]
    for path in sorted(folder.glob("thought_anchors/*/*/base_solution.json")):
        row = json.loads(path.read_bytes())
        gold = json.loads((path.parents[1] / "problem.json").read_bytes())["gt_answer"]
        yield "Thought Anchors", row["solution"], gold, row["is_correct"]


def main():
    ours, counts = Verifier(), defaultdict(Counter)
    for source, response, gold, label in cases(Path(sys.argv[1])):
        answer = extract(response)
        agrees = ours(answer and answer.text, gold) == bool(label)
        bare = verify(parse(f"\\boxed{{{gold}}}"), parse(response)) == bool(label)
        for name in (source, "All"):
            counts[name].update(labels=1, ours=agrees, bare=bare)
        if not agrees:
            print(
                f"{source}: labelled {label}, gold {gold!r}, read {answer}, in {response[-90:]!r}"
            )
    total = counts["All"] = counts.pop("All")
    print(
        table(
            ["Source", "Labels", "upturn", "Math-Verify"],
            [[n, *c.values()] for n, c in counts.items()],
        )
    )
    for name in ("ours", "bare"):
        low, high = binomtest(total[name], total["labels"]).proportion_ci()
        print(f"{name}: {total[name] / total['labels']:.2%} [{low:.2%}, {high:.2%}]")


if __name__ == "__main__":
    main()
