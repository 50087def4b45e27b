"""What a run would generate, and how much of that is stored already. Loads no weights."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass

from upturn.config import CHEAP_CONTROLS, SELECTIONS, Recipe
from upturn.engines.protocol import Engine
from upturn.engines.select import is_url
from upturn.evaluation.comparison import may_start_again, sampling_controls
from upturn.experiment.plan import Plan
from upturn.gates.trained import action_menu
from upturn.sampling.reasoner import Rollout
from upturn.strategies.choose import allowance_of
from upturn.tasks.questions import Question
from upturn.tasks.verify import Verify

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Need:
    stage: str
    generations: int
    exact: bool  # otherwise an upper bound: the count depends on what the model writes
    allowance_tokens: int
    stored: int


def needs(plan: Plan, engine: Engine | None = None) -> list[Need]:
    config, models = plan.config, plan.models
    # The store knows a model by its weights' hash, and a dry run should not download them.
    looking = bool(engine) or is_url(config.engine) or models.reasoner.checkpoint.has_weights

    if encoder := models.encoder:
        log.info(
            "The encoder is %s: %d of its %d layers, in %s. It needs about %.2f GB beside the "
            "engine.",
            encoder.checkpoint.name,
            encoder.layers,
            encoder.checkpoint.config.num_hidden_layers,
            encoder.precision,
            encoder.memory_bytes(models.longest_sequence) / 1e9,
        )

    def need(stage: str, generations: int, exact: bool, stored: int) -> Need:
        allowance = generations * plan.budget_of("base")
        return Need(stage, generations, exact, allowance, min(stored, generations))

    def stored_rollouts(
        questions: Sequence[Question], count: int, recipe: Recipe = models.recipe
    ) -> Iterator[tuple[Question, Rollout]]:
        reasoner = models.reasoner.following(recipe)
        for question in questions if looking else ():
            prompt_ids = reasoner.prompt_ids(question.text)
            for whole in models.source.stored(reasoner.rollout_request(prompt_ids, range(count))):
                yield question, reasoner.rollout(prompt_ids, whole)

    def stored_endings(rollout: Rollout, samples: Sequence[int]) -> int:
        menu = [a for a in action_menu(models.reasoner, rollout) if a.name != "restart"]
        requests = (models.reasoner.ending_request(rollout, action, samples) for action in menu)
        return sum(len(models.source.stored(request)) for request in requests)

    def training(verify: Verify) -> Iterator[Need]:
        rollouts, rescues = sum(1 for _ in stored_rollouts(plan.calibration, config.group)), 0
        for question, rollout in stored_rollouts(plan.train, config.group):
            rollouts += 1
            if not verify(rollout.generation.answer, question.gold):
                rescues += stored_endings(rollout, range(config.suffixes))
        yield need("Rollouts", len(plan.train + plan.calibration) * config.group, True, rollouts)
        batch_size = min(config.batch_size, len(plan.train) * config.group)
        cuts = sum(
            len(config.seeds) * config.steps * batch_size * config.cuts
            if recipe.policy == "cuts"
            else config.rescue_rollouts * (config.cuts + 1)
            for recipe in plan.recipes.values()
        )
        yield need("Rescues", cuts * config.suffixes, False, rescues)
        if rounds := sum(r.rounds for r in plan.recipes.values() if r.fit_threshold):
            firsts = len(plan.calibration) * max(1, config.group // 2)
            yield need("Threshold", len(config.seeds) * firsts * rounds, False, 0)

    def evaluation() -> Iterator[Need]:
        group, samplers = (
            config.evaluation_group,
            sampling_controls(plan.recipe_of("base"), config.num_base),
        )
        subset = plan.evaluation[: config.control_examples]
        for name, (recipe, count) in samplers.items():
            if name == "base" or name in config.controls:
                questions = subset if name == "instructed" else plan.evaluation
                stored = sum(1 for _ in stored_rollouts(questions, count, recipe))
                yield need(f"Evaluation: {name}", count * len(questions), True, stored)
        for name, strategy in plan.strategies.items():
            budget, answers = plan.budget_of(name), group * len(plan.evaluation)
            if allowance := allowance_of(strategy, budget):
                traces = answers * max(1, allowance // budget)
                yield Need(f"Evaluation: {name}", traces, False, answers * allowance, 0)
            else:
                log.warning("%s states no allowance, so its tokens are not counted.", name)
        each = sum(_corrections(*pair) for pair in plan.recipes.items()) * len(plan.evaluation)
        for name in set(config.controls) - {*samplers, *SELECTIONS}:
            questions = plan.evaluation if name in CHEAP_CONTROLS else subset
            each += _corrections(name, models.recipe) * len(questions)
        if not each:
            return
        stored = sum(
            min(stored_endings(rollout, [rollout.generation.sample]), len(config.seeds))
            for _, rollout in stored_rollouts(plan.evaluation, group)
        )
        yield need("Corrections", len(config.seeds) * group * each, False, stored)

    with models.connect(engine) if looking else nullcontext(), closing(plan.grader()) as verify:
        return [
            *(training(verify) if plan.train else ()),
            *(evaluation() if plan.evaluation else ()),
        ]


def _corrections(name: str, recipe: Recipe) -> int:
    """At most, for one answer. One that may start again is also tried in other orders."""
    if not may_start_again(name, recipe):
        return recipe.rounds
    return 2 if recipe.rounds == 1 else 6 * recipe.rounds
