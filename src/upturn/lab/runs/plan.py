"""A run, checked and laid out before any weights load: its models and its sets of questions."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from pkgutil import resolve_name
from typing import Literal, NamedTuple

from upturn.answers.custom import CustomGrader, CustomVerifier
from upturn.answers.verify import Grader, Verifier
from upturn.core.config import (
    CHEAP_CONTROLS,
    PLAIN_CONTROLS,
    PRESETS,
    Config,
    Recipe,
    is_url,
    own_settings,
    plain_name,
    warn_of_unread,
)
from upturn.core.episode import allowance_of
from upturn.core.errors import InputError
from upturn.core.extras import require
from upturn.core.files import Json
from upturn.corrector.calibration import SavedCalibration
from upturn.corrector.corrector import Corrector
from upturn.corrector.fitted import Fitted, is_calibration
from upturn.corrector.opening import default_heads, load_fitted, open_backend
from upturn.engines.protocol import Engine
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.episode import Order
from upturn.lab.questions.reading import Question, describe_columns, in_fixed_order, read_questions
from upturn.lab.runs.dry_run import Need, Stock
from upturn.lab.runs.folder import RunFolder
from upturn.strategies.choose import Choice, strategy_settings, with_own
from upturn.strategies.single import Single

log = logging.getLogger(__name__)

Command = Literal["train", "eval", "run"]
Choices = Mapping[str, Choice]  # by their names in the results

DEFAULT_VALIDATION_QUESTIONS = 32


class Entry(NamedTuple):
    """One way of answering, in a comparison."""

    name: str
    corrector: Corrector
    answers: int  # to each question
    other_orders: Sequence[Sequence[Order]] = ()  # of the samples, where its luck depends on that


def make_plan(command: Command, config: Config, verifier: CustomVerifier | None = None) -> "Plan":
    if verifier and config.verifier:
        raise InputError("Give a verifier as an argument or as a setting, not both.")
    if command == "train" and config.test_data:
        raise InputError("Training opens no test questions. Use --test-data with eval or run.")
    if command == "eval" and len(config.seeds) > 1:
        raise InputError("Seeds move the heads, and eval trains none. Use run for several seeds.")
    if command != "eval" and config.strategies:
        raise InputError(f"{command} trains and tries heads. Compare strategies with eval.")
    if config.short_answer is not None:
        raise InputError("The setting short_answer is not read here: every question is judged.")
    choices = {name: Choice.of(plain_name(name)) for name in config.strategies}
    given, source = config.model_fields_set, None
    # These settings only mean something with heads, so they ask for the default ones.
    if command == "eval" and {"heads", "variants", "encoder", "encoder_alignment"} & given:
        source = config.heads
    model = config.model if "model" in given else None
    source = source or default_heads(choices.values(), model, config.trust_remote_code)
    has_heads = command != "eval" or (source and not is_calibration(source))
    kind = Plan
    if has_heads:
        require("local", "The paper's method")
        kind = resolve_name("upturn.paper.study:Study")
    elif {*config.controls} - {*PLAIN_CONTROLS}:
        kind = resolve_name("upturn.paper.controlled:Controlled")
    return kind(command, config, load_fitted(source) if source else None, choices, verifier)


class Plan:
    """An evaluation of strategies. The paper extends it with its training and its controls."""

    def __init__(
        self,
        command: Command,
        config: Config,
        fitted: Fitted | None,
        choices: Choices,
        verifier: CustomVerifier | None,
    ) -> None:
        self.command, self.fitted = command, fitted
        self.custom_grader = CustomGrader(own) if (own := verifier or config.verifier) else None
        choices = choices or {"auto": Choice.of("auto")}
        if "primary" not in config.model_fields_set or config.primary == "upturn":
            config = config.model_copy(update={"primary": self._primary(choices)})
        self.config, changes = config, config.recipe_changes
        shared = strategy_settings([*choices.values()], config, changes.get("token_price"))
        start, read = fitted.recipe if fitted else Recipe(), _read_of_recipe(choices)
        is_priced = "token_price" in read and changes.get("policy", start.policy) == "actions"
        if not is_priced and any("token_price" in choice.reads for choice in choices.values()):
            changes.pop("token_price", None)
        self._choose_questions(whole_gold=start.but(changes).extractor == "whole")
        self.backend, given = self._open(changes)
        if command == "eval":
            own_changes = [n for n, v in changes.items() if PRESETS[config.preset].get(n) != v]
            names = ", ".join(choice.name for choice in choices.values())
            warn_of_unread(own_changes, names, read, "heads" in given)
        self.strategies = {
            name: choice.make(given | with_own(choice, shared, own_settings(name)[1]))
            for name, choice in self._untrained(choices).items()
        }
        self.fingerprints = {n: c.fingerprint for n, c in choices.items() if c.fingerprint}
        if isinstance(fitted, SavedCalibration):
            self.fingerprints["auto"] = fitted.fingerprint
        for name in (*self.strategies, "base"):
            if self.budget_of(name) > self.budget_of(""):
                raise InputError(f"The budget of {name} is above the run's. Raise --max-tokens.")
        self.check_prompts()

    @property
    def split(self) -> str | None:
        if self.command == "train":
            return None
        return "test" if self.config.test_data else "validation"

    @property
    def heads_hashes(self) -> dict[str, str]:
        return {}

    def describe_encoder(self) -> Json | None:
        return None

    def recipe_of(self, strategy: str) -> Recipe:
        """Its name may give it a budget of its own."""
        budget = own_settings(strategy)[1].get("max_tokens", self.backend.recipe.max_tokens)
        if strategy == "base":
            budget = self.config.base_max_tokens or budget
        return self.backend.recipe.but({"max_tokens": budget})

    def budget_of(self, strategy: str) -> int:
        """At most, for any question."""
        return self.recipe_of(strategy).max_tokens or self.backend.reasoner.context

    def grader(self) -> Grader:
        return self.custom_grader or Verifier()

    def check_prompts(self) -> None:
        reasoner = self.backend.reasoner
        if "instructed" in self.config.controls:  # its prompts are the longest
            reasoner = reasoner.following(reasoner.recipe.but(self._instructed))
        questions = (*self.train, *self.calibration, *self.evaluation)
        self.backend.longest_prompt = max(len(reasoner.prompt_ids(q.text)) for q in questions)

    def correctors(
        self, seed: int, folder: RunFolder, verify: Grader
    ) -> tuple[dict[str, Corrector], Json]:
        """Those to be compared, once it is connected; and what the outcome should say of them."""
        return {
            name: Corrector(self.backend.following(self.recipe_of(name)), strategy, name)
            for name, strategy in self.strategies.items()
        }, {"single_class_gates": []}

    def samplers(self) -> dict[str, tuple[Recipe, int]]:
        """Base and the controls that only sample: the recipe of each, and its number of samples."""
        base, count = self.recipe_of("base"), self.config.num_base
        return {
            "base": (base, count),
            "greedy": (base.but({"temperature": 0, "top_k": 0, "top_p": 1}), 1),
            "instructed": (base.but(self._instructed), count),
        }

    def questions_of(self, name: str) -> list[Question]:
        """A control that costs much may meet only the first ones."""
        is_dear = name in self.config.controls and name not in CHEAP_CONTROLS
        return self.evaluation[: self.config.control_examples if is_dear else None]

    def entry(
        self, name: str, correctors: Mapping[str, Corrector], is_right: Callable[[str | None], bool]
    ) -> Entry:
        """For base, one of the `correctors`, or a control. Only a ceiling may ask `is_right`."""
        if name in correctors:
            return Entry(name, correctors[name], self.config.evaluation_group)
        recipe, count = self.samplers()[name]
        return Entry(name, Corrector(self.backend.following(recipe), Single()), count)

    def needs(self, stock: Stock, verify: Grader) -> Iterator[Need]:
        """What it would generate, for a dry run."""
        if not self.evaluation:
            return
        for name, (recipe, count) in self.samplers().items():
            if name == "base" or name in self.config.controls:
                questions = self.questions_of(name)
                stored = sum(1 for _ in stock.drafts(questions, count, recipe))
                yield stock.need(f"Evaluation: {name}", count * len(questions), True, stored)
        answers = self.config.evaluation_group * len(self.evaluation)
        for name, strategy in self.strategies.items():
            if allowance := allowance_of(strategy, budget := self.budget_of(name)):
                traces = answers * max(1, allowance // budget)
                yield Need(f"Evaluation: {name}", traces, False, answers * allowance, 0)
            else:
                log.warning("%s states no allowance, so its tokens are not counted.", name)

    def resume(self) -> None:
        """Before it is connected."""
        output = None if self.config.overwrite else self.config.output
        if output and (epoch := RunFolder(output).epoch) is not None:
            self.backend.epoch = epoch

    def dry_run(self, engine: Engine | None = None) -> list[Need]:
        self.resume()
        backend = self.backend
        # The store knows a model by its weights' hash, and a dry run should not download them.
        looks = (
            bool(engine) or is_url(self.config.engine) or backend.reasoner.checkpoint.has_weights
        )
        with backend.connect(engine) if looks else nullcontext(), closing(self.grader()) as verify:
            return list(self.needs(Stock(backend, self.budget_of("base"), looks), verify))

    @property
    def _instructed(self) -> Json:
        recipe = self.backend.recipe
        return {"prompt_suffix": f"{recipe.prompt_suffix}\n\n{recipe.instruction}"}

    def _primary(self, choices: Choices) -> str:
        return "auto" if "auto" in choices else [*choices][-1]

    def _open(self, changes: Json) -> tuple[Backend, Json]:
        return open_backend(self.fitted, changes, self.config)

    def _untrained(self, choices: Choices) -> Choices:
        return choices

    def _seen(self) -> set[str]:
        return {*self.fitted.seen_questions} if self.fitted else set()

    def _choose_questions(self, whole_gold: bool) -> None:
        config, trains = self.config, self.command != "eval"
        sources = {}
        if trains or not config.test_data:
            if not config.data:
                raise InputError("No questions were given. Pass --data FILE, or --data gsm8k.")
            sources["train"] = read_questions(config.data, "train", config.columns, whole_gold)
        if config.test_data:
            sources["test"] = read_questions(config.test_data, "test", config.columns, whole_gold)
        self.data = {split: read.provenance for split, read in sources.items()}
        for provenance in self.data.values():
            log.info("%s: %s", provenance["source"], describe_columns(provenance))
        pools = {split: in_fixed_order(read.questions) for split, read in sources.items()}
        num_train, num_calibration = config.train_examples * trains, config.num_calibration * trains
        num_validation = (config.eval_examples or 1) * (self.split == "validation")
        pool = pools.get("train", [])
        if trains and len(pool) < num_train + num_calibration + num_validation:
            raise InputError(
                f"{config.data} has {len(pool)} distinct questions, too few for {num_train} to "
                f"train on, {num_calibration} to calibrate on and {num_validation} to validate on."
            )
        self.train, self.calibration = pool[:num_train], pool[num_train:][:num_calibration]
        seen = self._seen() | {question.id for question in self.train + self.calibration}
        self.evaluation = _evaluation_questions(config, pools, seen) if self.split else []


def _read_of_recipe(choices: Choices) -> set[str]:
    return {name for choice in choices.values() for name in choice.reads_of_recipe}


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
