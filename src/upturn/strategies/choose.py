"""From a name and settings to a strategy."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from upturn.common.loading import load_object
from upturn.config import STRATEGIES, Recipe, Tactics, own_settings
from upturn.errors import InputError
from upturn.method.thresholds import Calibration
from upturn.sampling.episode import Strategy
from upturn.storage.locate import is_calibration, read_card
from upturn.strategies.adaptive_vote import AdaptiveVote
from upturn.strategies.auto import Auto
from upturn.strategies.confident_answer import ConfidentAnswer
from upturn.strategies.correct import Correct
from upturn.strategies.force import Force, ThinkingOff
from upturn.strategies.single import Single
from upturn.strategies.stable_answer import StableAnswer
from upturn.strategies.vote import Vote

if TYPE_CHECKING:  # so that a replay loads no torch
    from upturn.gates.trained import TrainedHeads

_BUILT_IN: dict[str, Any] = {
    "single": Single,
    "force": Force,
    "thinking_off": ThinkingOff,
    "confident_answer": ConfidentAnswer,
    "stable_answer": StableAnswer,
    "vote": Vote,
    "adaptive_vote": AdaptiveVote,
    "correct": Correct,
    "auto": Auto,
}


@dataclasses.dataclass(frozen=True)
class Choice:
    """A strategy that has been found and checked, and has not yet met its heads."""

    name: str
    source: Any  # a class, or a strategy itself
    fingerprint: str | None = None  # of a user's own code

    @classmethod
    def of(cls, strategy: str | Strategy) -> "Choice":
        if not isinstance(strategy, str):
            found = cls(getattr(strategy, "__name__", type(strategy).__name__), strategy)
        elif strategy in _BUILT_IN:
            return cls(strategy, _BUILT_IN[strategy])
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
        """For a name that may come from anyone, and so must import nothing."""
        if name not in _BUILT_IN:
            raise InputError(f"Unknown strategy {name[:40]!r}. Use {', '.join(STRATEGIES)}.")
        return cls(name, _BUILT_IN[name])

    @property
    def reads(self) -> set[str]:
        if not (inspect.isclass(self.source) and dataclasses.is_dataclass(self.source)):
            return set()
        return {each.name for each in dataclasses.fields(self.source)}

    def make(
        self,
        settings: Mapping[str, Any],
        heads: "TrainedHeads | None" = None,
        recipe: Recipe | None = None,
        calibration: Calibration | None = None,
    ) -> Strategy:
        if self.source is Correct:
            if heads is None or recipe is None:
                raise InputError(
                    "The strategy correct needs heads for this model. Train some with upturn "
                    "train and pass --heads, or use --strategy auto, which needs none."
                )
            return Correct.of(heads, recipe)
        if not inspect.isclass(self.source):
            return self.source
        values = {name: value for name, value in settings.items() if name in self.reads}
        if self.source is Auto and calibration:
            values["calibration"] = calibration
        return cast(Strategy, self.source(**values))


def heads_and_strategies(
    heads: str | None, strategies: tuple[str, ...], model: str | None, trust_remote_code: bool
) -> tuple[str | None, tuple[str, ...]]:
    """Fills in what a command's flags leave open.

    `correct` gets the `default` heads, if they can read the model.
    """
    if not heads and "correct" in strategies:
        from upturn.engines.checkpoint import Checkpoint

        readable = read_card("default")[1]["vocabulary_hash"]
        if not model or Checkpoint.open(model, trust_remote_code).vocabulary_hash == readable:
            heads = "default"
    return heads, strategies or ("correct" if heads and not is_calibration(heads) else "auto",)


def strategy_settings(
    choices: Sequence[Choice], tactics: Tactics, token_price: float | None
) -> dict[str, Any]:
    """Those that were given. One that no strategy reads is refused."""
    given = tactics.model_dump(include=set(Tactics.model_fields), exclude_none=True)
    given.pop("short_answer", None)
    is_the_heads = any(choice.source is Correct for choice in choices)
    if token_price is not None:
        given["token_price"] = Recipe.checked({"token_price": token_price}).token_price
    for name in given:
        if not any(name in c.reads for c in choices) and (
            name != "token_price" or not is_the_heads
        ):
            readers = [known for known in _BUILT_IN if name in Choice.of(known).reads]
            raise InputError(
                f"The setting {name} is not read by {', '.join(c.name for c in choices)}. It "
                f"belongs to --strategy {' or '.join(readers)}."
            )
    return given


def plain_name(name: str) -> str:
    return own_settings(name)[0]


def with_own(choice: Choice, shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of one strategy. Its budget is not among them."""
    tactics = {name: value for name, value in own.items() if name != "max_tokens"}
    price = tactics.pop("token_price", None)
    return {**shared, **strategy_settings([choice], Tactics.checked(tactics), price)}


def allowance_of(strategy: Strategy, budget: int) -> int | None:
    """The most that it can generate for one answer, if it says."""
    allowance = getattr(strategy, "allowance", None)
    return allowance(budget) if allowance else None
