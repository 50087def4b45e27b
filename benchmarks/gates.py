"""Which features tell a right answer from a wrong one to the same question?

    python benchmarks/gates.py gsm8k --questions 200 --archive results/gsm8k/generations.jsonl

Each gate scores training questions that it was not fitted on, in five folds. With `--encoder`
the same rollouts are read by another model, such as the reasoner itself.
"""

import argparse
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import get_args

import torch

from upturn.config import Config, GateFeature, Recipe
from upturn.evaluation.gate_quality import gate_quality
from upturn.evaluation.statistics import mean_interval
from upturn.report.content import points
from upturn.report.markdown import table
from upturn.sampling.models import Models
from upturn.storage.heads import new_heads
from upturn.tasks.questions import in_fixed_order, read_questions
from upturn.tasks.verify import Verifier
from upturn.training.examples import collect_examples
from upturn.training.gate import train_gate

GROUP = 4
FOLDS = 5


GATES = {
    "The paper's": {},
    **{name: {"gate": "linear", "gate_features": [name]} for name in get_args(GateFeature)},
    "All four": {"gate": "linear"},
    "All four, pairwise": {"gate": "linear", "pairwise_weight": 1},
}


def held_out_scores(questions, recipe, width, share=1):
    """(score, correct) for each question's answered rollouts. `share` of the others train."""
    scored = {}
    for fold in range(FOLDS):
        others = [each for index, each in enumerate(questions) if index % FOLDS != fold]
        train = [example for each in others[: round(share * len(others))] for example in each]
        heads = new_heads(recipe, width)
        # A temperature changes no ranking, so it needs no questions of its own here.
        train_gate(heads, train, train, recipe, Config(), torch.Generator().manual_seed(0))
        for index in range(fold, len(questions), FOLDS):
            scored[index] = [
                (heads.gate_score(example.named_features), example.correct)
                for example in questions[index]
                if "answer" in example.named_features
            ]
    return list(scored.values())


def gain(scored):
    """The accuracy added by keeping the higher-scored of two answers."""
    pairs = [(a, b) for index, a in enumerate(scored) for b in scored[:index]]
    return fmean(max(a, b, key=lambda each: each[0])[1] - (a[1] + b[1]) / 2 for a, b in pairs)


def row(name, scored):
    quality = gate_quality([[each] for each in scored])
    aurocs = (quality["auroc"], quality["within_question_auroc"])
    gains = [gain(each) for each in scored if len(each) > 1]
    return [
        name,
        *("{mean:.2f} [{low:.2f}, {high:.2f}]".format(**each) for each in aurocs),
        quality["mixed_questions"],
        points(mean_interval(gains, (-1, 1))),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--encoder")
    parser.add_argument("--archive", type=Path)
    args = parser.parse_args()

    chosen = in_fixed_order(read_questions(args.data).questions)[: args.questions]
    models = Models(Recipe(encoder=args.encoder), Config(archive=args.archive))
    with models.connect(), closing(Verifier()) as verify:
        examples = collect_examples(models, verify, chosen, GROUP, lambda _: None)
    questions = [examples[first : first + GROUP] for first in range(0, len(examples), GROUP)]
    width = models.encoder.width
    rows = [
        row(name, held_out_scores(questions, Recipe(**settings), width))
        for name, settings in GATES.items()
    ]
    fewer = held_out_scores(questions, Recipe(**GATES["All four, pairwise"]), width, share=0.25)
    rows.append(row("The same, on a quarter of the questions", fewer))
    print(table(["Gate", "AUROC", "Within a question", "Such questions", "Gain, points"], rows))


if __name__ == "__main__":
    main()
