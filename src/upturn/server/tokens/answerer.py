"""Turns a chat request into choices that an engine writes."""

import asyncio
import math
import secrets
from dataclasses import dataclass
from datetime import date

from upturn.core.episode import PROBE_TOKENS, revises
from upturn.core.errors import InputError
from upturn.core.files import Json
from upturn.core.hashing import digest
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.reasoner import Prompt
from upturn.server.apis.reply import Reply
from upturn.server.asked import Asked
from upturn.server.completion import Completion
from upturn.server.holdout.ledger import Ledger
from upturn.server.policy import Policy, Treatment
from upturn.server.tokens.choice import TokenChoice
from upturn.server.tokens.request import TokenRequest
from upturn.strategies.auto import Auto
from upturn.strategies.single import Single
from upturn.strategies.vote import Vote

FORCED_ANSWER_TOKENS = 2 * PROBE_TOKENS  # the phrase and the answer


@dataclass(frozen=True)
class TokenAnswerer:
    corrector: Corrector
    policy: Policy
    ledger: Ledger
    chat_tokens: int | None  # the user's `--max-tokens`. That of trained heads is only for sums.

    @property
    def model(self) -> str:
        return self.corrector.backend.reasoner.checkpoint.name

    async def completion(self, fields: Json, asked: Asked, reply: Reply) -> Completion:
        request = TokenRequest.checked({**fields, "messages": asked.messages})
        treatment = self.policy.treatment(asked, self.ledger)
        corrector, prompt, limit = await asyncio.to_thread(self._prepare, request, asked, treatment)
        reply.begin_as(self.model)
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        seeds = [seed, *(int(digest(seed, index)[:15], 16) for index in range(1, asked.n))]
        choices = [
            TokenChoice(
                index,
                reply,
                corrector.following({}, each),
                prompt,
                limit,
                asked.upturn,
                request.stop,
            )
            for index, each in enumerate(seeds)
        ]
        return Completion(treatment, self.ledger, choices)

    def _prepare(
        self, request: TokenRequest, asked: Asked, treatment: Treatment
    ) -> tuple[Corrector, Prompt, float]:
        corrector = self.corrector.but(
            strategy=treatment.strategy,
            name=treatment.name,
            short_answer=treatment.has_short_answer,
        )
        changes = request.sampling() | ({"prompt_suffix": ""} if treatment.is_chat else {})
        if asked.upturn.threshold is not None:
            changes["threshold"] = asked.upturn.threshold
        effort = asked.effort or getattr(treatment.strategy, "effort", None)
        options: Json = {"enable_thinking": asked.thinks}
        if effort and effort != "none":
            options["reasoning_effort"] = "low" if effort == "minimal" else effort
        reasoner = corrector.following({**changes, "max_tokens": 1}, 0).backend.reasoner
        messages = [message.for_template() for message in request.messages]
        prompt = reasoner.prompt(messages, date.today(), options | request.chat_template_kwargs)
        room = reasoner.context - max(len(prompt.ids), len(prompt.ids_without_thinking))
        usual = self.chat_tokens if treatment.is_chat else corrector.backend.recipe.max_tokens
        share = self.policy.request_tokens // asked.n
        budget, limit = _budgets(corrector, asked.max_tokens or usual, room, share)
        return corrector.following({**changes, "max_tokens": budget}, 0), prompt, limit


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
