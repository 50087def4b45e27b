"""What a request gets, decided before anything is generated."""

import secrets
from dataclasses import dataclass, replace
from datetime import date
from typing import Literal

from upturn.corrector import Corrector
from upturn.errors import InputError
from upturn.method.actions import PROBE_TOKENS
from upturn.sampling.reasoner import Prompt
from upturn.server.wire import ChatRequest, UpturnOptions
from upturn.strategies.correct import Correct
from upturn.strategies.single import Single
from upturn.tasks.short_answer import has_short_answer

REQUEST_TOKENS = 2**18
FORCED_ANSWER_TOKENS = 2 * PROBE_TOKENS  # the phrase and the answer

Group = Literal["strategy", "holdout"]


@dataclass(frozen=True)
class Treatment:
    corrector: Corrector
    prompt: Prompt
    limit: int  # on the tokens of one choice
    is_chat: bool  # it has no short answer, and is left alone
    group: Group | None  # if chance alone chose between the strategy and one plain response


@dataclass(frozen=True)
class Policy:
    corrector: Corrector
    holdout: float = 0
    request_tokens: int = REQUEST_TOKENS

    def treatment(self, request: ChatRequest) -> Treatment:
        options, changes = request.upturn, request.recipe_changes()
        corrector = self.corrector.asked_for(options.strategy, request.effort)
        is_short = corrector.short_answer
        if is_short is None:
            is_short = has_short_answer(request.messages[-1].content)
        is_chat = options.enabled and not (is_short or options.ask_for_judgement)
        group: Group | None = None
        if is_chat or not options.enabled:
            corrector = _plain(corrector, "no_short_answer" if is_chat else "disabled")
            changes |= {"prompt_suffix": ""} if is_chat else {}
        elif not options.ask_for_judgement:
            group = "holdout" if secrets.SystemRandom().random() < self.holdout else "strategy"
        if group == "holdout":
            corrector = _plain(corrector, "holdout")
        elif options.enabled and not is_chat:
            corrector = _judging(corrector, options)

        reasoner = corrector.following({**changes, "max_tokens": 1}, 0).models.reasoner
        messages = [message.for_template() for message in request.messages]
        prompt = reasoner.prompt(messages, date.today(), request.template_options)
        room = reasoner.context - max(len(prompt.ids), len(prompt.ids_without_thinking))
        limit = share = self.request_tokens // request.n
        if not isinstance(corrector.strategy, Single):
            share = (limit - PROBE_TOKENS) // 3  # the rest is for probes and further traces
            if not isinstance(corrector.strategy, Correct) and room > 8 * FORCED_ANSWER_TOKENS:
                room -= FORCED_ANSWER_TOKENS
        if share < 1:
            raise InputError(f"n: {self.request_tokens} tokens are too few for so many choices.")
        budget = min(changes.get("max_tokens", corrector.models.recipe.max_tokens), room, share)
        corrector = corrector.following({**changes, "max_tokens": budget}, 0)
        return Treatment(corrector, prompt, limit, is_chat, group)


def _plain(corrector: Corrector, reason: str) -> Corrector:
    return corrector.but(strategy=Single(reason), name="single")


def _judging(corrector: Corrector, options: UpturnOptions) -> Corrector:
    strategy = corrector.strategy
    if options.cut is not None:
        if not isinstance(strategy, Correct):
            raise InputError("upturn.cut needs a server that runs the strategy correct.")
        strategy = strategy.cutting_at(options.cut, options.action)
    elif isinstance(strategy, Correct):
        strategy = replace(strategy, pass_unanswered=True)
    return corrector.but(strategy=strategy, short_answer=True)
