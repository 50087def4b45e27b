"""`calibrate`: let traces finish, and see what each threshold would have changed and saved."""

import logging
import math
from contextlib import closing
from pathlib import Path
from typing import Any

from upturn.answers.custom import CustomGrader
from upturn.answers.verify import Verifier
from upturn.core.config import Config
from upturn.core.errors import InputError
from upturn.core.files import check_same_job
from upturn.core.machine import software_versions
from upturn.corrector.calibration import ASKING, SavedCalibration
from upturn.corrector.fitted import CARD_FILE, read_card
from upturn.engines.protocol import Engine
from upturn.engines.select import require_engine
from upturn.engines.tokens.backend import Backend
from upturn.lab.questions.reading import Question, describe_columns, in_fixed_order, read_questions
from upturn.lab.replay.grids import TOLERANCES, curve, held_out_calibrations
from upturn.lab.replay.outcomes import Replay
from upturn.lab.replay.recording import Recording
from upturn.lab.replay.table import Row, write_table
from upturn.lab.replay.watching import calibration_of
from upturn.lab.runs.folder import RunFolder
from upturn.strategies.choose import Choice
from upturn.strategies.thresholds import TOLERANCE

log = logging.getLogger(__name__)

TABLE_FILE = "traces.jsonl"
LEAST_QUESTIONS = 20
TRACES = 100  # fewer than 80 cannot show that any threshold keeps to the default tolerance


def calibrate(
    config: Config, overwrite: bool = False, dry_run: bool = False, engine: Engine | None = None
) -> SavedCalibration | str:
    """It is saved in `config.output`. A dry run gives only what it would cost."""
    assert config.data and config.output
    if not engine:
        require_engine(config.engine)
    asked = {name: value for name, value in config.recipe_changes.items() if name in ASKING}
    read = read_questions(
        config.data, "train", config.columns, asked.get("extractor") == "whole", gold="optional"
    )
    log.info("%s: %s", config.data, describe_columns(read.provenance))
    questions = _enough(config, read.questions)
    custom = CustomGrader(config.verifier) if config.verifier else None
    backend = Backend.for_model(asked, config)
    folder = RunFolder(config.output)
    backend.epoch = (not overwrite and folder.epoch) or backend.epoch
    samples = config.samples or math.ceil(TRACES / len(questions))
    with backend.connect(engine), closing(custom or Verifier()) as verify:
        job = {
            **backend.recipe.model_dump(mode="json", include=set(ASKING)),
            "thinking_budget": config.thinking_budget,
            "engine": backend.source.info.identity,
            "precision": config.precision,
            "questions": read.provenance["sha256"],
            "columns": read.provenance["columns"],
            "number_of_questions": len(questions),
            "samples": samples,
            "seed": config.sampling_seed,
            "verifier": custom and custom.fingerprint,
        }
        if not overwrite:
            _check_output(config.output, job)
        recording = Recording(backend, questions, samples, thinking_budget=config.thinking_budget)
        if dry_run:
            return recording.cost()
        folder.begin(backend.epoch)
        log.info("%s", recording.cost())
        rows = recording.rows(verify)
    figures = held_out(rows, config.tolerance)
    saved = SavedCalibration(
        recipe=backend.recipe,
        calibration=calibration_of(rows),
        training={"job": job, "held_out": figures, "software": software_versions()},
        seen_questions=[question.id for question in questions],
    )
    saved.save(config.output)
    write_table(config.output / TABLE_FILE, rows, overwrite=True)
    return saved


def held_out(rows: list[Row], tolerance: float | None) -> list[dict[str, Any]]:
    """Several tolerances, each on questions that its threshold was not chosen on."""
    replay, auto = Replay(rows), Choice.of("auto")
    calibrations = held_out_calibrations(rows, replay.ids)
    shares = TOLERANCES if tolerance is None else sorted({0, tolerance})
    points = [p for each in shares for p in curve(replay, auto, {"tolerance": each}, calibrations)]
    return [{**point.record(), "measure": replay.measure} for point in points]


def finding(saved: SavedCalibration, tolerance: float | None) -> str:
    """What the figures mean, and the threshold that all the traces give."""
    if not (calibration := saved.calibration):
        return (
            "No trace was probed: the model thought too briefly or not at all, or the engine gives "
            "no log-probabilities. This calibration holds only how the questions were asked."
        )
    tolerance = TOLERANCE if tolerance is None else tolerance
    threshold = calibration.threshold(tolerance)
    found = "auto never stops early"
    if threshold:
        found = f"the threshold is {threshold:g}, which changed {calibration.changed[threshold]}"
    return (
        "In the table each question met a threshold from the other four fifths. Brackets hold 95% "
        f"intervals. On all {calibration.traces} traces, at a tolerance of {tolerance:g}, {found}."
    )


def _enough(config: Config, read: list[Question]) -> list[Question]:
    """Those with a gold answer if there are enough of them, and otherwise all, with none."""
    questions = in_fixed_order(read)
    if len(questions) < LEAST_QUESTIONS:
        if questions:
            log.warning("Only %d questions have a gold answer, so none is used.", len(questions))
        distinct = {question.id: Question(question.text, "") for question in read}
        questions = [distinct[key] for key in sorted(distinct)]
    if "train_examples" in config.model_fields_set:
        questions = questions[: config.train_examples]
    if len(questions) < LEAST_QUESTIONS:
        raise InputError(
            f"{len(questions)} distinct questions are too few to calibrate on. "
            f"{LEAST_QUESTIONS} would do, and {TRACES} are better."
        )
    return questions


def _check_output(output: Path, job: dict[str, Any]) -> None:
    if (output / CARD_FILE).exists():
        check_same_job(output, read_card(output)[1].get("training", {}).get("job", {}), job)
    elif output.is_file() or any(output.glob("[!.]*")):
        raise InputError(f"{output} holds something else. Choose another, or pass --overwrite.")
