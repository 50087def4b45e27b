"""Whether the study of the gate is unfair to it, through its head or its encoder's context.

    python benchmarks/gate_checks.py gate_rows.jsonl results/gate

It reads the stored features, and judges each model's gate on that model's own traces.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from upturn.answers.custom import grader_for
from upturn.core.config import SMOL_ENCODER
from upturn.core.markdown import interval, table
from upturn.core.meter import Meter
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.store.database import Store
from upturn.lab.questions.columns import Columns
from upturn.lab.questions.responses import read_labelled
from upturn.lab.runs.folder import RunFolder
from upturn.lab.runs.gate_quality import auroc, resampled_interval
from upturn.paper.encoder import Encoder
from upturn.paper.gate_study.features import AnswerReader
from upturn.paper.gate_study.figures import auroc_gain
from upturn.paper.gate_study.folds import Folds
from upturn.paper.stored_features import FeatureArchive


def stored_features(responses, study, settings):
    """The features (n, d), and whether the encoder read each response whole (n,)."""
    files = LocalCheckpoint.open(SMOL_ENCODER, False)
    encoder = Encoder(files, torch.device("cpu"), None, settings["encoder_int8"])
    reader = AnswerReader(encoder, responses, settings["context"])
    with closing(FeatureArchive(study / "features.jsonl", Store())) as archive:
        return reader.read(archive, Meter()).numpy(), ~np.array(reader.shortened)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("study", type=Path)
    args = parser.parse_args()
    settings = json.loads((args.study / "settings.json").read_bytes())
    with closing(grader_for(None)) as verify:
        responses = read_labelled(
            args.rows, None, None, (), Columns(), settings["extractor"], verify
        )
    records = list(RunFolder(args.study).records())
    features, whole = stored_features(responses, args.study, settings)
    folds = Folds(responses, settings["folds"])
    brevity = np.array([-len(each.text) for each in responses])

    def judged(scores, rows):
        own = folds.by_question(rows, scores, brevity)
        return (
            (rows & ~folds.correct).sum(),
            interval(resampled_interval(own, lambda each: auroc(each[:, :3]))),
            interval(resampled_interval(own, auroc_gain, (-1, 1)), "+.2f"),
        )

    lines = []
    for reasoner in records[0]["scores"]:
        own = folds.reasoners == reasoner
        gate = np.array([record["scores"][reasoner] for record in records])
        # Its penalty is tuned, in case the paper's head overfits so few traces.
        regression = folds.combined(reasoner, [features])
        lines += [
            [reasoner, "The gate", *judged(gate, own)],
            ["", "The gate, on traces read whole", *judged(gate, own & whole)],
            ["", "A logistic regression on its feature", *judged(regression, own)],
        ]
    print(table(["Model", "Score", "Wrong answers", "AUROC", "Over length's"], lines))


if __name__ == "__main__":
    main()
