"""From a name and settings to a strategy."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, cast

from upturn.core.config import STRATEGIES, Recipe, Tactics
from upturn.core.episode import Strategy
from upturn.core.errors import InputError
from upturn.core.loading import load_object
from upturn.strategies.adaptive_vote import AdaptiveVote
from upturn.strategies.auto import Auto
from upturn.strategies.confident_answer import ConfidentAnswer
from upturn.strategies.force import Force, ThinkingOff
from upturn.strategies.single import Single
from upturn.strategies.stable_answer import StableAnswer
from upturn.strategies.vote import Vote

_BUILT_IN: dict[str, Any] = {
    "single": Single,
    "force": Force,
    "thinking_off": ThinkingOff,
    "confident_answer": ConfidentAnswer,
    "stable_answer": StableAnswer,
    "vote": Vote,
    "adaptive_vote": AdaptiveVote,
    "correct": "upturn.paper.correct:Correct",  # it plugs in by name, as a user's does
    "auto": Auto,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A strategy that has been found and checked, and has not yet met its settings."""

    name: str
    source: Any  # a class, or a strategy itself
    fingerprint: str | None = None  # of a user's own code

    @classmethod
    def of(cls, strategy: str | Strategy) -> "Choice":
        if not isinstance(strategy, str):
            found = cls(getattr(strategy, "__name__", type(strategy).__name__), strategy)
        elif strategy in _BUILT_IN:
            return cls.built_in(strategy)
        elif ":" in strategy:
            found = cls(strategy, *load_object(strategy, "strategy"))
        else:
            raise InputError(
                f"Unknown strategy {strategy!r}. Use {', '.join(STRATEGIES)}, or module:object."
            )
        is_class = inspect.isclass(found.source)
        try:
            inspect.signature(found.source() if is_class else found.source).bind("episode")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{found.name} is not a strategy, which is called with one episode: {error}."
            ) from error
        return found

    @classmethod
    def built_in(cls, name: str) -> "Choice":
        """For a name that may come from anyone, and so must import no code that it names."""
        if name not in _BUILT_IN:
            raise InputError(f"Unknown strategy {name[:40]!r}. Use {', '.join(STRATEGIES)}.")
        source = _BUILT_IN[name]
        return cls(name, resolve_name(source) if isinstance(source, str) else source)

    @property
    def reads(self) -> set[str]:
        if not (inspect.isclass(self.source) and dataclasses.is_dataclass(self.source)):
            return set()
        return {each.name for each in dataclasses.fields(self.source)}

    @property
    def reads_of_recipe(self) -> Collection[str]:
        """The settings that it takes from its episode's recipe, which no other strategy reads."""
        return getattr(self.source, "reads_of_recipe", ())

    def make(self, settings: Mapping[str, Any]) -> Strategy:
        if not inspect.isclass(self.source):
            return self.source
        values = {name: settings[name] for name in self.reads & settings.keys()}
        return cast(Strategy, self.source(**values))


def strategy_settings(
    choices: Sequence[Choice], tactics: Tactics, token_price: float | None
) -> dict[str, Any]:
    """Those that were given. One that no strategy reads is refused."""
    given = tactics.model_dump(include=set(Tactics.model_fields), exclude_none=True)
    given.pop("short_answer", None)
    if token_price is not None:
        given["token_price"] = Recipe.checked({"token_price": token_price}).token_price
    for name in given:
        if not any(name in (*c.reads, *c.reads_of_recipe) for c in choices):
            readers = [known for known in _BUILT_IN if name in Choice.of(known).reads]
            raise InputError(
                f"The setting {name} is not read by {', '.join(c.name for c in choices)}. It "
                f"belongs to --strategy {' or '.join(readers)}."
            )
    return given


def with_own(choice: Choice, shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of one strategy. Its budget is not among them."""
    tactics = {name: value for name, value in own.items() if name != "max_tokens"}
    price = tactics.pop("token_price", None)
    return {**shared, **strategy_settings([choice], Tactics.checked(tactics), price)}
