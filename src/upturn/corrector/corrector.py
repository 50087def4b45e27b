"""The public face: a model, and a strategy, ready to answer questions."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from upturn.answers.short_answer import has_short_answer
from upturn.core.config import Runtime, Tactics, warn_of_unread
from upturn.core.episode import Decision, Strategy, allowance_of, revises
from upturn.core.errors import InputError
from upturn.core.files import Json
from upturn.core.parallel import parallel_map
from upturn.core.response import Response
from upturn.corrector.fitted import Fitted
from upturn.corrector.opening import load_fitted, open_backend
from upturn.engines.chat import Messages
from upturn.engines.protocol import Engine
from upturn.engines.select import require_engine
from upturn.engines.tokens.account import response_of
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.episode import Observer, Order, TokenEpisode
from upturn.engines.tokens.reasoner import Prompt
from upturn.engines.tokens.recent import RecentDrafts
from upturn.engines.tokens.trace import TokenTrace, given_draft
from upturn.strategies.auto import Auto
from upturn.strategies.choose import Choice, strategy_settings
from upturn.strategies.single import Single


class Corrector:
    """Answers questions by a strategy. Threads may share one."""

    def __init__(self, backend: Backend, strategy: Strategy, name: str = "own") -> None:
        self.backend, self.strategy, self.name = backend, strategy, name
        self.short_answer: bool | None = None  # unless set, decided for each question
        self._fitted: Fitted | None = None
        self._given: Json = {}  # to strategies, by a calibration or by heads
        self._settings: Json = {}  # of the strategies, by the user
        self._recent = RecentDrafts()

    @classmethod
    def for_model(
        cls,
        model: str | Path,
        strategy: str | Strategy = "auto",
        *,
        engine: str | Engine = "auto",
        seed: int = 0,
        store: bool = False,
        **settings: Any,
    ) -> Self:
        """A corrector for any chat model. Arguments are as `from_pretrained`'s."""
        return cls._open(None, strategy, engine, seed, store, {**settings, "model": str(model)})

    @classmethod
    def from_pretrained(
        cls,
        heads: str | Path = "default",
        *,
        engine: str | Engine = "auto",
        seed: int = 0,
        store: bool = False,
        strategy: str | Strategy | None = None,
        **settings: Any,
    ) -> Self:
        """Load a calibration or trained heads, from a built-in name, a folder or a Hub ID.

        `settings` replace those saved with the heads: `model`, `max_tokens`, `threshold`, `effort`,
        `device` and the others of `Recipe`, `Tactics` and `Runtime`. `seed` moves sampling.
        With `store`, responses are kept on disk and reused. Unless it is named,
        the `strategy` is `auto` for a calibration, and `correct` for trained heads.
        """
        fitted = load_fitted(heads)
        return cls._open(fitted, strategy or fitted.strategy, engine, seed, store, settings)

    @classmethod
    def _open(
        cls,
        fitted: Fitted | None,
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
        if named:
            require_engine(runtime.engine)
        tactics, choice = Tactics.checked(taken(Tactics.model_fields)), Choice.of(strategy)
        price = (
            None if "token_price" in choice.reads_of_recipe else settings.pop("token_price", None)
        )
        values = strategy_settings([choice], tactics, price)
        backend, given = open_backend(fitted, settings, runtime)
        warn_of_unread(settings, choice.name, choice.reads_of_recipe, "heads" in given)
        corrector = cls(backend, choice.make(given | values), choice.name)
        backend.connect(None if isinstance(engine, str) else engine, store or bool(runtime.archive))
        corrector._fitted, corrector._given, corrector._settings = fitted, given, values
        if choice.fingerprint:
            values["strategy_hash"] = choice.fingerprint[:16]
        corrector.short_answer = tactics.short_answer
        return corrector

    @property
    def has_heads(self) -> bool:
        return "heads" in self._given

    def save_pretrained(self, folder: str | Path) -> None:
        """Save what was loaded, with the settings now in force, such as a changed threshold."""
        if self._fitted is None:
            raise InputError("Only a corrector made by from_pretrained can be saved.")
        self._fitted.save(Path(folder), self.backend.recipe)

    def ask(self, question: str | Messages) -> Response:
        """`question` is text, or chat messages that end with the user's."""
        return self.respond(self.episode(self.backend.reasoner.prompt(question)))[0]

    def ask_many(self, questions: Iterable[str | Messages]) -> list[Response]:
        """As `ask` for each question, in shared batches."""
        return list(
            parallel_map(self.ask, [questions] if isinstance(questions, str) else questions)
        )

    def correct(self, question: str | Messages, response: str | Sequence[int]) -> Response:
        """Judge, and if need be correct, a response that you have as text or token IDs."""
        return self.respond(self.episode(self.backend.reasoner.prompt(question), given=response))[0]

    def answers(
        self, question: str, orders: Sequence[Order], same: Callable[[str, str], bool] | None = None
    ) -> list[Response]:
        """Several answers to one question, each from its own order of numbered samples."""
        prompt = self.backend.reasoner.prompt(question)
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
    ) -> TokenEpisode:
        draft = None
        if given is not None:
            draft = given_draft(self.backend.reasoner, prompt.ids, given)
            draft = self._recent.with_logprobs(draft, self.backend)
        same = same or self.backend.verifier.same
        return TokenEpisode(
            self.backend, prompt, same, order, draft, observer, limit, self.short_answer
        )

    def respond(self, episode: TokenEpisode) -> tuple[Response, Decision[TokenTrace]]:
        strategy, name = self.strategy, self.name
        if not self._judges(episode.prompt.question):
            strategy, name = Single("no_short_answer"), "single"
        decision = episode.run(strategy)
        if self.has_heads:
            self._recent.remember(episode.writings[0].finish())
        written = len(episode.writings) - len(episode.probes) - len(episode.checks)
        self.backend.meter.count(free=max(0, self.most_traces - written))
        return response_of(episode, decision, name), decision

    @property
    def job(self) -> dict[str, Any]:
        """All that decides its answers."""
        info, recipe = self.backend.source.info, self.backend.recipe
        changed = recipe.model_dump(
            mode="json", exclude_defaults=True, exclude={"model", "encoder"}
        )
        return {
            "model": info.identity[:16],
            "precision": f"{info.precision} {info.tuning}".strip(),
            "seed": self.backend.runtime.sampling_seed,
            "strategy": self.name,
            "heads": self._fitted and self._fitted.fingerprint[:16],
            "short_answer": self.short_answer,
            **self._settings,
            **changed,
        }

    @property
    def most_traces(self) -> int:
        """For one answer. It only scales the progress that is shown."""
        budget = 10**6  # beside which its probes count for little
        return math.floor((allowance_of(self.strategy, budget) or budget) / budget)

    def but(self, **changes: Any) -> Self:
        """The same corrector with another `backend`, another `strategy` or the like."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def following(self, changes: Mapping[str, Any], seed: int | None = None) -> Self:
        """Under other settings of its recipe."""
        return self.but(backend=self.backend.following(changes, seed))

    @property
    def settings(self) -> Json:
        """What strategies' fields are filled from."""
        return self._given | self._settings

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _judges(self, question: str) -> bool:
        if isinstance(self.strategy, Single | Auto):
            return True
        if self.short_answer is not None:
            return self.short_answer
        return revises(self.strategy) or has_short_answer(question)
