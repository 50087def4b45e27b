"""Which strategy a request gets, decided before anything is generated."""

from dataclasses import dataclass, replace
from typing import Any

from upturn.answers.short_answer import has_short_answer
from upturn.core.episode import Strategy
from upturn.core.errors import InputError
from upturn.core.files import Json
from upturn.server.asked import Asked
from upturn.server.holdout.ledger import Draw, Ledger
from upturn.strategies.auto import Auto
from upturn.strategies.choose import Choice
from upturn.strategies.single import Single
from upturn.strategies.watching import Watching

REQUEST_TOKENS = 2**18


@dataclass(frozen=True)
class Treatment:
    strategy: Strategy
    name: str
    has_short_answer: bool | None
    is_chat: bool = False  # by its wording, it asks for no short answer
    is_judged: bool = True  # false where it gets only the guards, or not even those
    draw: Draw | None = None  # if chance chose whether it is held out


@dataclass(frozen=True)
class Policy:
    strategy: Strategy
    name: str
    settings: Json  # from which a strategy that a request names is made
    short_answer: bool | None = None
    holdout: float | None = None  # None tapers for `auto`, and is 0 for other strategies
    request_tokens: int = REQUEST_TOKENS

    def treatment(
        self, asked: Asked, ledger: Ledger, is_structured: bool = False, can_probe: bool = True
    ) -> Treatment:
        """A structured request has tools, a schema or images, so only its model may reply."""
        options, strategy, name = asked.upturn, self.strategy, self.name
        if not options.enabled:
            return Treatment(Single("disabled"), "single", None, is_judged=False)
        if options.strategy:
            name, strategy = options.strategy, Choice.built_in(options.strategy).make(self.settings)
        is_short = self.short_answer
        if is_short is None:
            is_short = not is_structured and has_short_answer(asked.question)
        is_chat = not (is_short or options.ask_for_judgement)
        if isinstance(strategy, Auto):
            return self._auto(strategy, asked, ledger, is_chat, can_probe)
        if isinstance(strategy, Single) and (is_chat or is_structured):
            return Treatment(Single("no_short_answer"), name, False, is_chat, is_judged=False)
        if is_chat or is_structured:
            guards = Choice.built_in("auto").make(self.settings | asked.tactics)
            return Treatment(guards, "auto", False, is_chat, is_judged=False)
        draw = None if options.ask_for_judgement else ledger.draw(self.holdout or 0)
        if draw and draw.is_held:
            return Treatment(Single("holdout"), "single", True, draw=draw)
        return Treatment(_for_request(strategy, asked), name, True, draw=draw)

    def _auto(
        self, auto: Auto, asked: Asked, ledger: Ledger, is_chat: bool, can_probe: bool
    ) -> Treatment:
        """Its probes tell it which requests have a short answer."""
        is_named = asked.upturn.ask_for_judgement
        auto = replace(_for_request(auto, asked), calibration=ledger.tuner, **asked.tactics)
        is_short = True if is_named else self.short_answer
        can_stop = can_probe and auto.tolerance and auto.effort != "high" and is_short is not False
        if auto.token_price is not None:
            draw = None if is_named else ledger.draw(self.holdout or 0)
            held: Strategy = Auto(0, auto.thinking_budget, auto.effort)
        else:
            draw = ledger.draw(self.holdout) if can_stop and not is_named else None
            held = Watching(**{name: getattr(auto, name) for name in _WATCHING})
        return Treatment(
            held if draw and draw.is_held else auto, "auto", is_short, is_chat, True, draw
        )


_WATCHING = ("tolerance", "thinking_budget", "effort", "calibration")


def _for_request(strategy: Any, asked: Asked) -> Any:
    if for_request := getattr(strategy, "for_request", None):
        return for_request(asked.upturn.cut, asked.upturn.action)
    if asked.upturn.cut is not None:
        raise InputError("upturn.cut needs a server that runs the strategy correct.")
    return strategy
