"""Whether the study of the gate is unfair to it, through its head or its encoder's context.

    python benchmarks/gate_checks.py gate_rows.jsonl results/gate

It reads the stored features, and judges each model's gate on that model's own traces.
"""

import argparse
import json
import logging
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
from upturn.lab.runs.gate_quality import auroc, resampled_interval
from upturn.paper.encoder import Encoder
from upturn.paper.gate_study.features import AnswerReader
from upturn.paper.gate_study.figures import auroc_gain
from upturn.paper.gate_study.folds import Folds
from upturn.paper.logistic import Logistic
from upturn.paper.stored_features import FeatureArchive


def stored_features(responses, study, settings):
    """The features (n, d), and whether the encoder read each response whole (n,)."""
    files = LocalCheckpoint.open(SMOL_ENCODER, False)
    encoder = Encoder(files, torch.device("cpu"), None, settings["encoder_int8"])
    readers = [AnswerReader(encoder, [each], settings["context"]) for each in responses]
    with closing(FeatureArchive(study / "features.jsonl", Store())) as archive:
        features = torch.cat([reader.read(archive, Meter()) for reader in readers])
    return features, np.array([not reader.shortened for reader in readers])


def regression_scores(folds, reasoner, features):
    """By a head whose penalty is tuned, in case the paper's overfits so few traces."""
    correct, questions = torch.tensor(folds.correct).float(), torch.tensor(folds.questions)
    scores = np.zeros(len(features))
    for train, calibration, test in folds.parts(reasoner):
        head, rows = Logistic([features.shape[1]]), train | calibration
        head.fit(features[rows], correct[rows], questions[rows], torch.Generator().manual_seed(0))
        scores[test] = head(features[test]).detach().numpy()
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("study", type=Path)
    args = parser.parse_args()
    logging.disable()
    settings = json.loads((args.study / "settings.json").read_bytes())
    with closing(grader_for(None)) as verify:
        responses = read_labelled(
            args.rows, None, None, (), Columns(), settings["extractor"], verify
        )
    records = [json.loads(x) for x in (args.study / "records.jsonl").read_bytes().splitlines()]
    features, whole = stored_features(responses, args.study, settings)
    folds = Folds(responses, settings["folds"])
    weights, brevity = np.array([(each.weight, -len(each.text)) for each in responses]).T

    def judged(scores, rows):
        columns = np.stack([scores, folds.correct, weights, brevity], 1)
        own = [columns[rows & (folds.questions == q)] for q in np.unique(folds.questions[rows])]
        return (
            (rows & ~folds.correct).sum(),
            interval(resampled_interval(own, lambda each: auroc(each[:, :3]))),
            interval(resampled_interval(own, auroc_gain, (-1, 1)), "+.2f"),
        )

    lines = []
    for reasoner in records[0]["scores"]:
        own = folds.reasoners == reasoner
        gate = np.array([record["scores"][reasoner] for record in records])
        regression = regression_scores(folds, reasoner, features)
        lines += [
            [reasoner, "The gate", *judged(gate, own)],
            ["", "The gate, on traces read whole", *judged(gate, own & whole)],
            ["", "A logistic regression on its feature", *judged(regression, own)],
        ]
    print(table(["Model", "Score", "Wrong answers", "AUROC", "Over length's"], lines))


if __name__ == "__main__":
    main()
