"""A run, checked and laid out before any weights load: its models and its sets of questions."""

import logging
from dataclasses import dataclass, field
from typing import Any, Literal

from upturn.config import (
    CONTROLS_WITHOUT_HEADS,
    PRESETS,
    Config,
    Correction,
    Recipe,
    own_settings,
    warn_of_unread,
)
from upturn.errors import InputError
from upturn.evaluation.comparison import sampling_controls
from upturn.gates.trained import TrainedHeads
from upturn.sampling.episode import Strategy
from upturn.sampling.models import Models
from upturn.storage.calibration import SavedCalibration, calibration_for
from upturn.storage.heads import SavedHeads, folder_name
from upturn.storage.locate import is_calibration
from upturn.strategies.choose import (
    Choice,
    heads_and_strategies,
    strategy_settings,
    with_own,
)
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
    recipes: dict[str, Recipe]  # of the heads' method: `upturn` or `correct`, then the variants
    heads: dict[str, SavedHeads]  # empty when they are yet to be trained
    strategies: dict[str, Strategy] = field(default_factory=dict)  # those other than the heads' own
    fingerprints: dict[str, str] = field(default_factory=dict)  # of own code or a calibration
    train: list[Question] = field(default_factory=list)
    calibration: list[Question] = field(default_factory=list)
    evaluation: list[Question] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)  # provenance, by split

    @property
    def split(self) -> str | None:
        if self.command == "train":
            return None
        return "test" if self.config.test_data else "validation"

    def recipe_of(self, strategy: str) -> Recipe:
        """Its name may give it a budget of its own."""
        budget = own_settings(strategy)[1].get("max_tokens", self.models.recipe.max_tokens)
        if strategy == "base":
            budget = self.config.base_max_tokens or budget
        return self.models.recipe.but({"max_tokens": budget})

    def budget_of(self, strategy: str) -> int:
        """At most, for any question."""
        return self.recipe_of(strategy).max_tokens or self.models.reasoner.context

    def grader(self) -> Grader:
        return self.custom_grader or Verifier()

    def check_prompts(self) -> None:
        reasoner = self.models.reasoner
        if "instructed" in self.config.controls:  # its prompts are the longest
            reasoner = reasoner.following(sampling_controls(reasoner.recipe, 1)["instructed"][0])
        questions = (*self.train, *self.calibration, *self.evaluation)
        self.models.longest_prompt = max(len(reasoner.prompt_ids(q.text)) for q in questions)


def make_plan(command: Command, config: Config, verifier: CustomVerifier | None = None) -> Plan:
    if verifier and config.verifier:
        raise InputError("Give a verifier as an argument or as a setting, not both.")
    custom_grader = CustomGrader(own) if (own := verifier or config.verifier) else None
    if command == "train" and config.test_data:
        raise InputError("Training opens no test questions. Use --test-data with eval or run.")
    if command == "eval" and len(config.seeds) > 1:
        raise InputError("Seeds move the heads, and eval trains none. Use run for several seeds.")
    trains = command != "eval"
    if trains and config.strategies:
        raise InputError(f"{command} trains and tries heads. Compare strategies with eval.")
    source, names = (None, ("correct",)) if trains else _wanted(config)
    parts = {name: own_settings(name) for name in names}
    choices = {name: Choice.of(plain) for name, (plain, _) in parts.items()}
    if any(plain == "correct" and changed for plain, changed in parts.values()):
        raise InputError("For correct under other settings, use a variant.")
    corrects, main = "correct" in choices, "correct" if "correct" in config.strategies else "upturn"
    fitted = (
        SavedCalibration.load(source)
        if source and is_calibration(source) and not corrects
        else None
    )
    heads = _saved_heads(source, main, config) if source and not fitted else {}
    changes = config.recipe_changes
    price = changes.get("token_price")
    settings = strategy_settings(list(choices.values()), config, price)
    if config.short_answer is not None:
        raise InputError("The setting short_answer is not read here: every question is judged.")
    start = heads[main].card.recipe if heads else Recipe()
    has_auto = any(choice.name == "auto" for choice in choices.values())
    if has_auto and not (corrects and changes.get("policy", start.policy) == "actions"):
        changes.pop("token_price", None)
    if not trains:
        config = _with_primary(config, names, main)
        own_changes = [n for n, value in changes.items() if PRESETS[config.preset].get(n) != value]
        warn_of_unread(own_changes, ", ".join(names), corrects, bool(heads))
        needy = sorted({*config.controls, *config.variants} - {*CONTROLS_WITHOUT_HEADS})
        if needy and not corrects:
            raise InputError(f"These need heads and --strategy correct: {', '.join(needy)}.")
    recipe = (fitted.recipe if fitted else start).but(changes)
    sources, whole_gold = {}, recipe.extractor == "whole"
    if command != "eval" or not config.test_data:
        if not config.data:
            raise InputError("No questions were given. Pass --data FILE, or --data gsm8k.")
        sources["train"] = read_questions(config.data, "train", config.columns, whole_gold)
    if config.test_data:
        sources["test"] = read_questions(config.test_data, "test", config.columns, whole_gold)
    for read in sources.values():
        log.info("%s: %s", read.provenance["source"], describe_columns(read.provenance))
    pools = {split: in_fixed_order(read.questions) for split, read in sources.items()}

    if trains and any("heads" in each for each in config.variants.values()):
        raise InputError(f"{command} trains every variant. Only eval takes a variant's heads.")
    num_train = config.train_examples if trains else 0
    num_seen = num_train + config.num_calibration if trains else 0
    num_validation = 0 if command == "train" or config.test_data else config.eval_examples or 1
    pool = pools.get("train", [])
    if len(pool) < num_seen + num_validation and trains:
        raise InputError(
            f"{config.data} has {len(pool)} distinct questions, too few for {num_train} to train "
            f"on, {num_seen - num_train} to calibrate on and {num_validation} to validate on."
        )
    seen = {question.id for question in pool[:num_seen]}
    seen.update(*(saved.card.seen_questions for saved in heads.values()))
    seen.update(fitted.seen_questions if fitted else ())
    evaluation = [] if command == "train" else _evaluation_questions(config, pools, seen)

    if trains or heads:
        models = Models(recipe, config)
    else:
        models = Models.without_heads(changes, config, fitted)
    recipes = _recipes(config, models, main, heads) if corrects else {}
    for name, saved in heads.items():
        models.check_heads(saved, recipes.get(name, models.recipe))
    own_heads = TrainedHeads(heads[main].heads) if heads else None
    strategies = {
        name: choice.make(
            with_own(choice, settings, parts[name][1]),
            own_heads,
            models.recipe,
            calibration_for(models.recipe.model, fitted),
        )
        for name, choice in choices.items()
        if name != "correct" or not (trains or heads)  # which is then refused
    }
    data = {split: read.provenance for split, read in sources.items()}
    plan = Plan(
        command,
        config,
        models,
        custom_grader,
        recipes,
        heads,
        strategies,
        {name: choice.fingerprint for name, choice in choices.items() if choice.fingerprint}
        | ({"auto": fitted.fingerprint} if fitted else {}),
        pool[:num_train],
        pool[num_train:num_seen],
        evaluation,
        data,
    )
    for name in (*strategies, "base"):
        if plan.budget_of(name) > (models.recipe.max_tokens or models.reasoner.context):
            raise InputError(f"The budget of {name} is above the run's. Raise --max-tokens.")
    plan.check_prompts()
    return plan


def _wanted(config: Config) -> tuple[str | None, tuple[str, ...]]:
    """The heads to load, if any, and the strategies to evaluate."""
    given = config.model_fields_set
    # These settings only mean something with heads, so they ask for the default ones.
    implied = {"heads", "variants", "encoder", "encoder_alignment"} & given
    return heads_and_strategies(
        config.heads if implied else None,
        tuple(dict.fromkeys(config.strategies)),
        config.model if "model" in given else None,
        config.trust_remote_code,
    )


def _with_primary(config: Config, names: tuple[str, ...], main: str) -> Config:
    """Unless it is named, it is the heads' method, or `auto`, or else the last strategy."""
    if "primary" in config.model_fields_set and config.primary != "upturn":
        return config
    primary = main if "correct" in names else "auto" if "auto" in names else names[-1]
    return config.model_copy(update={"primary": primary})


def _recipes(
    config: Config, models: Models, main: str, heads: dict[str, SavedHeads]
) -> dict[str, Recipe]:
    recipes = {main: models.recipe}
    for name, changes in config.variants.items():
        settings = {key: value for key, value in changes.items() if key != "heads"}
        if heads:  # as those heads were trained, but for what is set now
            trained = config.recipe(heads[name].card.recipe.but(settings))
            settings = {**trained.model_dump(include=set(Correction.model_fields)), **settings}
        recipes[name] = models.recipe.but(settings)
    return recipes


def _saved_heads(source: str, main_name: str, config: Config) -> dict[str, SavedHeads]:
    """A variant uses the heads that it names, or those trained for it, or else the main ones."""
    main = SavedHeads.load(source)
    assert main.folder
    heads = {main_name: main}
    for name, changes in config.variants.items():
        own = main.folder.with_name(folder_name(name))
        other = changes.get("heads") or (own if own.is_dir() else None)
        heads[name] = SavedHeads.load(other) if other else main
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
