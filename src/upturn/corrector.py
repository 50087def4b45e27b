"""The public face: a model, a strategy and perhaps heads, ready to answer questions."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from upturn.common.parallel import parallel_map
from upturn.config import Runtime, Tactics, warn_of_unread
from upturn.engines.protocol import Engine
from upturn.errors import InputError
from upturn.gates.trained import TrainedHeads
from upturn.method.heads import Heads
from upturn.response import Response
from upturn.sampling.account import response_of
from upturn.sampling.episode import Episode, Observer, Order, Strategy
from upturn.sampling.models import Models
from upturn.sampling.reasoner import Prompt
from upturn.sampling.recent import RecentDrafts
from upturn.sampling.trace import Trace
from upturn.storage.calibration import SavedCalibration, calibration_for
from upturn.storage.heads import SavedHeads
from upturn.storage.locate import is_calibration
from upturn.strategies.auto import Auto
from upturn.strategies.choose import Choice, allowance_of, strategy_settings
from upturn.strategies.correct import Correct
from upturn.strategies.single import Single
from upturn.tasks.short_answer import has_short_answer
from upturn.text.chat import Messages


class Corrector:
    """Answers questions by a strategy. Threads may share one."""

    def __init__(
        self,
        models: Models,
        heads: Heads | None = None,
        strategy: Strategy | None = None,
        name: str = "correct",
    ) -> None:
        """Without a `strategy`, it is the heads' method."""
        self.models = models
        self.heads = heads
        trained = TrainedHeads(heads) if heads else None
        self.strategy = strategy or Choice.of("correct").make({}, trained, models.recipe)
        self.name = name
        self.short_answer: bool | None = None  # unless set, decided for each question
        self._saved: SavedHeads | SavedCalibration | None = None
        self._settings: dict[str, Any] = {}  # of the strategies
        self._recent = RecentDrafts()

    @classmethod
    def for_model(
        cls,
        model: str | Path,
        strategy: str | Strategy = "auto",
        *,
        engine: str | Engine = "auto",
        seed: int = 0,
        store: bool = True,
        **settings: Any,
    ) -> Self:
        """A corrector with no heads, for any chat model. Arguments are as `from_pretrained`'s."""
        return cls._open(None, strategy, engine, seed, store, {**settings, "model": str(model)})

    @classmethod
    def from_pretrained(
        cls,
        heads: str | Path = "default",
        *,
        engine: str | Engine = "auto",
        seed: int = 0,
        store: bool = True,
        strategy: str | Strategy | None = None,
        **settings: Any,
    ) -> Self:
        """Load heads from a built-in name, a folder or a Hub ID.

        `settings` replace those saved with the heads: `model`, `max_tokens`, `threshold`, `effort`,
        `device` and the others of `Recipe`, `Tactics` and `Runtime`. `seed` moves sampling.
        Without the `store`, nothing is reused and nothing is written to disk. Unless it is named,
        the `strategy` is `auto` for heads from `calibrate`, and `correct` for any others.
        """
        if is_calibration(heads) and strategy != "correct":
            return cls._open(
                SavedCalibration.load(heads), strategy or "auto", engine, seed, store, settings
            )
        saved = SavedHeads.load(heads)
        return cls._open(saved, strategy or "correct", engine, seed, store, settings)

    @classmethod
    def _open(
        cls,
        saved: SavedHeads | SavedCalibration | None,
        strategy: str | Strategy,
        engine: str | Engine,
        seed: int,
        store: bool,
        settings: dict[str, Any],
    ) -> Self:
        def taken(names: Iterable[str]) -> dict[str, Any]:
            return {name: settings.pop(name) for name in names if name in settings}

        named = {"engine": engine} if isinstance(engine, str) else {}
        runtime = Runtime.checked({"sampling_seed": seed, **taken(Runtime.model_fields), **named})
        tactics, choice = Tactics.checked(taken(Tactics.model_fields)), Choice.of(strategy)
        corrects = choice.source is Correct
        price = None if corrects else taken(["token_price"]).get("token_price")
        values = strategy_settings([choice], tactics, price)
        warn_of_unread(settings, choice.name, corrects, has_heads=isinstance(saved, SavedHeads))
        heads = None
        if isinstance(saved, SavedHeads):
            models, heads = Models(saved.card.recipe.but(settings), runtime), saved.heads
            models.check_heads(saved, models.recipe)
        else:
            models = Models.without_heads(settings, runtime, saved)
        made = _made(choice, values, models, saved)
        corrector = cls(
            models.connect(None if isinstance(engine, str) else engine, store),
            heads,
            made,
            choice.name,
        )
        corrector._saved, corrector._settings = saved, values
        if choice.fingerprint:
            values["strategy_hash"] = choice.fingerprint[:16]
        corrector.short_answer = tactics.short_answer
        return corrector

    def save_pretrained(self, folder: str | Path) -> None:
        """Save the heads with the settings now in force, such as a changed threshold."""
        saved, changes = self._saved, {"recipe": self.models.recipe}
        if saved is None:
            raise InputError("Only a corrector made by from_pretrained can be saved.")
        if isinstance(saved, SavedCalibration):
            saved.model_copy(update=changes).save(Path(folder))
        else:
            SavedHeads(saved.heads, saved.card.model_copy(update=changes)).save(Path(folder))

    def ask(self, question: str | Messages) -> Response:
        """`question` is text, or chat messages that end with the user's."""
        return self.respond(self.episode(self.models.reasoner.prompt(question)))[0]

    def ask_many(self, questions: Iterable[str | Messages]) -> list[Response]:
        """As `ask` for each question, in shared batches."""
        return list(
            parallel_map(self.ask, [questions] if isinstance(questions, str) else questions)
        )

    def correct(self, question: str | Messages, response: str | Sequence[int]) -> Response:
        """Judge, and if need be correct, a response that you have as text or token IDs."""
        return self.respond(self.episode(self.models.reasoner.prompt(question), given=response))[0]

    def answers(
        self, question: str, orders: Sequence[Order], same: Callable[[str, str], bool] | None = None
    ) -> list[Response]:
        """Several answers to one question, each from its own order of numbered samples."""
        prompt = self.models.reasoner.prompt(question)
        episodes = [self.episode(prompt, order, same=same) for order in orders]
        return [response for response, _ in parallel_map(self.respond, episodes)]

    def episode(
        self,
        prompt: Prompt,
        order: Order = int,
        given: str | Sequence[int] | None = None,
        observer: Observer | None = None,
        same: Callable[[str, str], bool] | None = None,
        limit: float = math.inf,
    ) -> Episode:
        rollout = None
        if given is not None:
            rollout = self.models.reasoner.given(prompt.ids, given)
            rollout = self._recent.with_logprobs(rollout, self.models)
        same = same or self.models.verifier.same
        return Episode(
            self.models, prompt, same, order, rollout, observer, limit, self.short_answer
        )

    def respond(self, episode: Episode) -> tuple[Response, Trace]:
        """The response, and the trace that it is."""
        strategy, name = self.strategy, self.name
        if not self._judges(episode.prompt.question):
            strategy, name = Single("no_short_answer"), "single"
        decision = episode.run(strategy)
        if self.heads:
            self._recent.remember(episode.writings[0].finish().rollout)
        written = len(episode.writings) - len(episode.probes) - len(episode.checks)
        self.models.meter.count(free=max(0, self.most_traces - written))
        return response_of(episode, decision, name), decision.trace

    @property
    def job(self) -> dict[str, Any]:
        """All that decides its answers."""
        info, recipe = self.models.source.info, self.models.recipe
        changed = recipe.model_dump(
            mode="json", exclude_defaults=True, exclude={"model", "encoder"}
        )
        return {
            "model": info.identity[:16],
            "precision": f"{info.precision} {info.tuning}".strip(),
            "seed": self.models.runtime.sampling_seed,
            "strategy": self.name,
            "heads": self._saved and self._saved.fingerprint[:16],
            "short_answer": self.short_answer,
            **self._settings,
            **changed,
        }

    @property
    def most_traces(self) -> int:
        """For one answer. It only scales the progress that is shown."""
        if isinstance(self.strategy, Correct):
            return 1 + self.strategy.rounds
        budget = 10**6  # beside which its probes count for little
        return math.floor((allowance_of(self.strategy, budget) or budget) / budget)

    def but(self, **changes: Any) -> Self:
        """The same corrector with other `models`, another `strategy` or the like."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def following(self, changes: Mapping[str, Any], seed: int) -> Self:
        """Under one request's settings of sampling and correction."""
        models, strategy = (
            self.models.following(self.models.recipe.but(changes), seed),
            self.strategy,
        )
        if isinstance(strategy, Correct):
            strategy = replace(strategy, threshold=models.recipe.threshold)
        return self.but(models=models, strategy=strategy)

    def asked_for(self, name: str | None, **settings: Any) -> Self:
        """With another built-in strategy, or other settings where its strategy is `auto`."""
        if not (name or (settings and isinstance(self.strategy, Auto))):
            return self
        choice = Choice.built_in(name or "auto")
        made = _made(choice, {**self._settings, **settings}, self.models, self._saved)
        return self.but(strategy=made, name=choice.name)

    def close(self) -> None:
        self.models.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _judges(self, question: str) -> bool:
        if isinstance(self.strategy, Single | Auto):
            return True
        if self.short_answer is not None:
            return self.short_answer
        return isinstance(self.strategy, Correct) or has_short_answer(question)


def _made(
    choice: Choice,
    settings: Mapping[str, Any],
    models: Models,
    saved: SavedHeads | SavedCalibration | None,
) -> Strategy:
    if isinstance(saved, SavedHeads):
        heads, saved = TrainedHeads(saved.heads), None
    else:
        heads = None
    return choice.make(settings, heads, models.recipe, calibration_for(models.recipe.model, saved))
