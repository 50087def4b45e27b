"""What a request gets, decided before anything is generated."""

import math
import secrets
from dataclasses import dataclass
from datetime import date
from typing import Literal

from upturn.answers.short_answer import has_short_answer
from upturn.core.episode import PROBE_TOKENS, revises
from upturn.core.errors import InputError
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.reasoner import Prompt
from upturn.server.wire import ChatRequest, UpturnOptions
from upturn.strategies.auto import Auto
from upturn.strategies.single import Single
from upturn.strategies.vote import Vote

REQUEST_TOKENS = 2**18
FORCED_ANSWER_TOKENS = 2 * PROBE_TOKENS  # the phrase and the answer

Group = Literal["strategy", "holdout"]


@dataclass(frozen=True)
class Treatment:
    corrector: Corrector
    prompt: Prompt
    limit: float  # on the tokens of one choice
    is_chat: bool  # by its wording, it asks for no short answer
    group: Group | None  # if chance alone chose between the strategy and one plain response


@dataclass(frozen=True)
class Policy:
    corrector: Corrector
    holdout: float = 0
    request_tokens: int = REQUEST_TOKENS

    def treatment(self, request: ChatRequest) -> Treatment:
        options, changes = request.upturn, request.recipe_changes()
        corrector = self.corrector.asked_for(options.strategy, **request.tactics)
        is_short = corrector.short_answer
        if is_short is None:
            is_short = has_short_answer(request.messages[-1].content)
        is_chat = options.enabled and not (is_short or options.ask_for_judgement)
        changes |= {"prompt_suffix": ""} if is_chat else {}
        # `auto` guards every request, and its probes tell it which have a short answer.
        is_left_alone = is_chat and not isinstance(corrector.strategy, Auto)
        group: Group | None = None
        if is_left_alone or not options.enabled:
            corrector = _plain(corrector, "no_short_answer" if is_chat else "disabled")
        elif not options.ask_for_judgement:
            group = "holdout" if secrets.SystemRandom().random() < self.holdout else "strategy"
        if group == "holdout":
            corrector = _plain(corrector, "holdout")
        elif options.enabled and not is_left_alone:
            corrector = _judging(corrector, options)

        reasoner = corrector.following({**changes, "max_tokens": 1}, 0).backend.reasoner
        messages = [message.for_template() for message in request.messages]
        prompt = reasoner.prompt(messages, date.today(), request.template_options)
        room = reasoner.context - max(len(prompt.ids), len(prompt.ids_without_thinking))
        asked = changes.get("max_tokens", corrector.backend.recipe.max_tokens)
        budget, limit = _budgets(corrector, asked, room, self.request_tokens // request.n)
        corrector = corrector.following({**changes, "max_tokens": budget}, 0)
        return Treatment(corrector, prompt, limit, is_chat, group)


def _budgets(
    corrector: Corrector, asked: int | None, room: int, share: int
) -> tuple[int | None, float]:
    """Of one trace, and of all that one choice generates. `share` is that choice's of a request."""
    strategy, limit = corrector.strategy, math.inf
    if not isinstance(strategy, Single | Auto) or corrector.most_traces > 1:
        # The rest is for probes and further traces. A plain vote opens all of them at once.
        at_once = corrector.most_traces if isinstance(strategy, Vote) else 1
        limit, share = share, (share - PROBE_TOKENS) // (3 if asked else at_once + 2)
        if not revises(strategy) and room > 8 * FORCED_ANSWER_TOKENS:
            room -= FORCED_ANSWER_TOKENS
    if share < 1:
        raise InputError("n: a request may generate too few tokens for so many choices.")
    return min(asked or room, room, share) if asked or share < room else None, limit


def _plain(corrector: Corrector, reason: str) -> Corrector:
    return corrector.but(strategy=Single(reason), name="single")


def _judging(corrector: Corrector, options: UpturnOptions) -> Corrector:
    strategy = corrector.strategy
    if isinstance(strategy, Auto) and not options.ask_for_judgement:
        return corrector
    if for_request := getattr(strategy, "for_request", None):
        strategy = for_request(options.cut, options.action)
    elif options.cut is not None:
        raise InputError("upturn.cut needs a server that runs the strategy correct.")
    return corrector.but(strategy=strategy, short_answer=True)
