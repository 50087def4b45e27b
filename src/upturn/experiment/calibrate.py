"""`calibrate`: sample a user's questions, fit `auto` to them, and say how it does on others."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from upturn.common.paths import check_same_job
from upturn.config import Config
from upturn.engines.protocol import Engine
from upturn.errors import InputError
from upturn.evaluation.curves import Point
from upturn.evaluation.replay import Replay
from upturn.experiment.recording import Recording
from upturn.experiment.replay import held_out_rules
from upturn.sampling.defaults import thinks
from upturn.sampling.models import Models
from upturn.sampling.writing import CHECKPOINT_TOKENS
from upturn.storage.locate import CARD_FILE, read_card
from upturn.storage.provenance import software_versions
from upturn.storage.rule import ASKING, SavedRule
from upturn.storage.table import Row, write_table
from upturn.strategies.auto import EFFORTS, Auto
from upturn.strategies.force import Force
from upturn.strategies.single import Single
from upturn.tasks.custom import CustomGrader
from upturn.tasks.questions import Question, describe_columns, in_fixed_order, read_questions
from upturn.tasks.verify import Verifier
from upturn.training.rule import RuleFitter

log = logging.getLogger(__name__)

TABLE_FILE = "traces.jsonl"
LEAST_QUESTIONS, GOOD_QUESTIONS = 20, 100
LEAST_VOTERS = 3
THINKING_SAMPLES, PLAIN_SAMPLES = 4, 8


def calibrate(
    config: Config, overwrite: bool = False, dry_run: bool = False, engine: Engine | None = None
) -> SavedRule | str:
    """The fitted heads, which lie in `config.output`. A dry run gives only what they would cost."""
    assert config.data and config.output
    asked = {name: value for name, value in config.recipe_changes.items() if name in ASKING}
    read = read_questions(
        config.data, "train", config.columns, asked.get("extractor") == "whole", gold="optional"
    )
    log.info("%s: %s", config.data, describe_columns(read.provenance))
    questions = _enough(config, read.questions)
    custom = CustomGrader(config.verifier) if config.verifier else None
    models = Models.without_heads(asked, config)
    does_think = thinks(models.reasoner.chat)
    samples = config.samples or (THINKING_SAMPLES if does_think else PLAIN_SAMPLES)
    if not questions[0].gold and (samples < LEAST_VOTERS or not models.recipe.temperature):
        raise InputError(
            f"With no gold answers, a vote stands in for them. That needs --samples {LEAST_VOTERS} "
            "or more, and a temperature above 0."
        )
    with models.connect(engine), closing(custom or Verifier()) as verify:
        job = {
            **models.recipe.model_dump(mode="json", include=set(ASKING)),
            "engine": models.source.info.identity,
            "questions": read.provenance["sha256"],
            "columns": read.provenance["columns"],
            "number_of_questions": len(questions),
            "samples": samples,
            "seed": config.sampling_seed,
            "verifier": custom and custom.fingerprint,
        }
        if not overwrite:
            _check_output(config.output, job)
        every = CHECKPOINT_TOKENS if does_think else None
        recording = Recording(models, questions, samples, probe_every=every)
        if dry_run:
            return recording.cost()
        config.output.mkdir(parents=True, exist_ok=True)
        log.info("%s", recording.cost())
        rows = recording.rows(verify)
    log.info("Fitting.")
    training = {"job": job, "held_out": held_out(rows), "software": software_versions()}
    saved = SavedRule(
        recipe=models.recipe,
        rule=RuleFitter(rows).fit(),
        training=training,
        seen_questions=[question.id for question in questions],
    )
    saved.save(config.output)
    write_table(config.output / TABLE_FILE, rows, overwrite=True)
    return saved


def held_out(rows: list[Row]) -> list[dict[str, Any]]:
    """Each effort, on questions that its rule was not fitted on, beside one plain sample."""
    replay = Replay(rows)
    rules = held_out_rules(rows, replay.ids)
    records = [
        Point("single", {}, replay.outcome(lambda _: Single())).record(),
        Point("force", {}, replay.outcome(lambda _: Force())).record(),
    ]
    for effort, price in EFFORTS.items():
        outcome = replay.outcome(lambda name, price=price: Auto(price, rules(name)))  # type: ignore[misc]
        records.append({**Point("auto", {}, outcome).record(), "setting": f"effort={effort}"})
    return [{**record, "measure": replay.measure} for record in records]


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
            f"{len(questions)} distinct questions are too few to fit on and to measure on. "
            f"{LEAST_QUESTIONS} would do, and {GOOD_QUESTIONS} give an accuracy to about 10 points."
        )
    return questions


def _check_output(output: Path, job: dict[str, Any]) -> None:
    if (output / CARD_FILE).exists():
        check_same_job(output, read_card(output)[1].get("training", {}).get("job", {}), job)
    elif output.is_file() or any(output.glob("[!.]*")):
        raise InputError(f"{output} holds something else. Choose another, or pass --overwrite.")
