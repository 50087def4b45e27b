"""A run, checked and laid out before any weights load: its models and its sets of questions."""

import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from upturn.config import Config, Correction, Recipe
from upturn.errors import InputError
from upturn.evaluation.strategies import sampling_controls
from upturn.models import Models
from upturn.runs.heads import SavedHeads, folder_name
from upturn.tasks.custom import CustomGrader, CustomVerifier
from upturn.tasks.questions import Question, describe_columns, in_fixed_order, read_questions
from upturn.tasks.verify import Grader, Verifier

log = logging.getLogger(__name__)

Command = Literal["train", "eval", "run"]

DEFAULT_VALIDATION_QUESTIONS = 32


@dataclass
class Plan:
    command: Command
    config: Config
    models: Models
    custom_grader: CustomGrader | None
    recipes: dict[str, Recipe]  # by strategy: `upturn`, then the variants
    heads: dict[str, SavedHeads]  # empty when they are yet to be trained
    train: list[Question] = field(default_factory=list)
    calibration: list[Question] = field(default_factory=list)
    evaluation: list[Question] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # provenance, by split

    @property
    def split(self) -> str | None:
        if self.command == "train":
            return None
        return "test" if self.config.test_data else "validation"

    def grader(self) -> Grader:
        return self.custom_grader or Verifier()

    def check_prompts(self) -> None:
        reasoner = self.models.reasoner
        if "instructed" in self.config.controls:  # its prompts are the longest
            reasoner = reasoner.following(sampling_controls(reasoner.recipe, 1)["instructed"][0])
        for question in (*self.train, *self.calibration, *self.evaluation):
            reasoner.prompt_ids(question.text)


def make_plan(command: Command, config: Config, verifier: CustomVerifier | None = None) -> Plan:
    if verifier and config.verifier:
        raise InputError("Give a verifier as an argument or as a setting, not both.")
    custom_grader = CustomGrader(own) if (own := verifier or config.verifier) else None
    if command == "train" and config.test_data:
        raise InputError("Training opens no test questions. Use --test-data with eval or run.")
    if command == "eval" and len(config.seeds) > 1:
        raise InputError("Seeds move the heads, and eval trains none. Use run for several seeds.")
    heads = _saved_heads(config) if command == "eval" else {}
    recipe = config.recipe(heads["upturn"].card.recipe if heads else None)
    sources, whole_gold = {}, recipe.extractor == "whole"
    if command != "eval" or not config.test_data:
        if not config.data:
            raise InputError("No questions were given. Pass --data FILE, or --data gsm8k.")
        sources["train"] = read_questions(config.data, "train", config.columns, whole_gold)
    if config.test_data:
        sources["test"] = read_questions(config.test_data, "test", config.columns, whole_gold)
    for source in sources.values():
        log.info("%s: %s", source.provenance["source"], describe_columns(source.provenance))
    pools = {split: in_fixed_order(source.questions) for split, source in sources.items()}

    if not heads and any("heads" in changes for changes in config.variants.values()):
        raise InputError(f"{command} trains every variant. Only eval takes a variant's heads.")
    num_train = 0 if heads else config.train_examples
    num_seen = 0 if heads else num_train + config.num_calibration
    num_validation = 0 if command == "train" or config.test_data else config.eval_examples or 1
    pool = pools.get("train", [])
    if len(pool) < num_seen + num_validation and not heads:
        raise InputError(
            f"{config.data} has {len(pool)} distinct questions, too few for {num_train} to train "
            f"on, {num_seen - num_train} to calibrate on and {num_validation} to validate on."
        )
    seen = {question.id for question in pool[:num_seen]}
    seen.update(*(saved.card.seen_questions for saved in heads.values()))
    evaluation = [] if command == "train" else _evaluation_questions(config, pools, seen)

    models = Models(recipe, config)
    recipes = {"upturn": models.recipe}
    for name, changes in config.variants.items():
        settings = {key: value for key, value in changes.items() if key != "heads"}
        if heads:  # as those heads were trained, but for what is set now
            trained = config.recipe(heads[name].card.recipe.but(settings))
            settings = {**trained.model_dump(include=set(Correction.model_fields)), **settings}
        recipes[name] = models.recipe.but(settings)
    for name, saved in heads.items():
        models.check_heads(saved, recipes[name])
    data = {split: source.provenance for split, source in sources.items()}
    plan = Plan(
        command,
        config,
        models,
        custom_grader,
        recipes,
        heads,
        pool[:num_train],
        pool[num_train:num_seen],
        evaluation,
        data,
    )
    plan.check_prompts()
    return plan


def _saved_heads(config: Config) -> dict[str, SavedHeads]:
    """A variant uses the heads that it names, or those trained for it, or else the main ones."""
    main = SavedHeads.load(config.heads)
    assert main.folder
    heads = {"upturn": main}
    for name, changes in config.variants.items():
        own = main.folder.with_name(folder_name(name))
        source = changes.get("heads") or (own if own.is_dir() else None)
        heads[name] = SavedHeads.load(source) if source else main
    return heads


def _evaluation_questions(
    config: Config, pools: dict[str, list[Question]], seen: set[str]
) -> list[Question]:
    """All of a test file by default, or validation questions from the training file's far end."""
    pool = pools["test"] if config.test_data else pools["train"][::-1]
    unseen = [question for question in pool if question.id not in seen]
    if config.test_data and len(unseen) < len(pool):
        log.warning(
            "Left out %d test questions that the heads trained on.", len(pool) - len(unseen)
        )
    if len(unseen) < (config.eval_examples or 1):
        raise InputError(
            f"{config.test_data or config.data} has {len(unseen)} questions that the heads have "
            f"not trained on, and {config.eval_examples or 1} are needed."
        )
    default = None if config.test_data else DEFAULT_VALIDATION_QUESTIONS
    return unseen[: config.eval_examples or default]
