"""From a file of responses to a folder of scores and figures."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from upturn.answers.custom import grader_for
from upturn.core.config import SMOL_ENCODER, Config
from upturn.core.errors import InputError
from upturn.core.files import Json, write_whole
from upturn.core.hashing import digest, file_digest
from upturn.core.machine import software_versions
from upturn.core.meter import Meter
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.store.database import Store
from upturn.lab.questions.columns import Columns
from upturn.lab.questions.responses import Labelled, read_labelled
from upturn.lab.runs.description import describe_checkpoint
from upturn.lab.runs.folder import RunFolder
from upturn.paper.encoder import Encoder
from upturn.paper.gate_study.features import AnswerReader
from upturn.paper.gate_study.figures import ALL_FREE, LENGTH, figures
from upturn.paper.gate_study.folds import Folds
from upturn.paper.gate_study.report import render
from upturn.paper.stored_features import FeatureArchive

log = logging.getLogger(__name__)

_SETTINGS = {"encoder_int8", "extractor", "threshold", "seeds", "gate_epochs", "learning_rate"}


def judge_gate(
    file: Path,
    config: Config,
    num_folds: int,
    context: int | None = None,
    response_column: str | None = None,
    label_column: str | None = None,
    signals: Sequence[str] = (),
) -> Json:
    """Whatever can be wrong with the input is found before the encoder reads anything."""
    assert config.output
    if taken := {LENGTH, ALL_FREE}.intersection(signals):
        raise InputError(f"The signal {taken.pop()} is built in. Rename the column.")
    with closing(grader_for(config.verifier)) as verify:
        columns = response_column, label_column, signals, Columns(*config.columns)
        rows = read_labelled(file, *columns, config.extractor, verify)
    # One with no answer scores 0 by rule, and would flatter the gate.
    responses = [each for each in rows if each.answer]
    folds = Folds(responses, num_folds)
    trainable = _trainable(responses, folds)
    files = LocalCheckpoint.open(config.encoder or SMOL_ENCODER, config.trust_remote_code)
    device = hardware.choose_device(config.device)
    encoder = Encoder(files, device, config.encoder_layers, config.encoder_int8)
    context = min(context or files.cached_context, files.cached_context)
    reader, meter = AnswerReader(encoder, responses, context), Meter()
    settings = {
        **config.model_dump(mode="json", include=_SETTINGS),
        "encoder": files.pinned,
        "encoder_layers": encoder.layers,
        "context": context,
        "folds": num_folds,
        "signals": list(signals),
    }
    as_read = digest(
        [[r.question.id, r.text, r.correct, r.reasoner, r.weight, str(r.signals)] for r in rows]
    )
    folder = RunFolder(config.output)
    with ExitStack() as resources:
        identity = {"command": "gate", **settings, "responses_hash": as_read}
        resources.enter_context(folder.claimed(identity, config.overwrite))
        resources.enter_context(closing(encoder))
        store = resources.enter_context(closing(Store()))
        archive = config.archive and FeatureArchive(config.archive, store)
        features = reader.read(
            resources.enter_context(closing(archive)) if archive else store, meter
        )
        scores = {name: folds.gate_scores(name, features, config) for name in trainable}
        with folder.recording("records") as record:
            for row in _records(rows, folds, scores):
                record(row)
        result = {
            "status": "success",
            **figures(responses, folds, scores, config.threshold),
            "responses": {
                "answered": len(responses),
                "unanswered": len(rows) - len(responses),
                "undecided": len(verify.undecided),
                "shortened": sum(reader.shortened),
                "questions": len(set(folds.questions)),
                "encoder_tokens": reader.tokens,
            },
            "config": settings,
            "provenance": _provenance(file, encoder, device, meter),
        }
        write_whole(folder.path / "report.md", render(result))
        return folder.finish(result)


def _records(rows: Sequence[Labelled], folds: Folds, scores: Json) -> Iterator[Json]:
    places = itertools.count()  # among those with an answer
    for number, each in enumerate(rows, 1):
        place = next(places) if each.answer else None
        yield {
            "row": number,
            "question": each.question.id,
            "reasoner": each.reasoner,
            "correct": each.correct,
            "weight": each.weight,
            "fold": None if place is None else int(folds.numbers[place]),
            "scores": {name: 0.0 if place is None else own[place] for name, own in scores.items()},
        }


def _provenance(file: Path, encoder: Encoder, device: torch.device, meter: Meter) -> Json:
    return {
        "data": {"name": file.name, "sha256": file_digest(file)},
        "encoder": {**describe_checkpoint(encoder.checkpoint), "precision": encoder.precision},
        "hardware": hardware.describe(device),
        "software": software_versions(),
        "work": meter.summary(),
    }


def _trainable(responses: Sequence[Labelled], folds: Folds) -> list[str]:
    reasoners = dict.fromkeys(each.reasoner for each in responses)
    if not (trainable := list(filter(folds.can_train, reasoners))):
        raise InputError(
            f"{len(responses)} responses have an answer that can be read, and "
            f"{sum(not each.correct for each in responses)} of those are wrong. A gate needs one "
            "model's right and wrong answers outside every fold, on several questions each."
        )
    if others := [name for name in reasoners if name not in trainable]:
        log.warning("Too few right or wrong answers to train on: %s.", ", ".join(others))
    return trainable
