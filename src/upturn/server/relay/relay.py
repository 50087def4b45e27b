"""Turns a chat request into choices that the upstream writes."""

import sys
from dataclasses import dataclass
from functools import partial

from upturn.answers.verify import Verifier
from upturn.core.config import Recipe
from upturn.core.episode import PROBE_TOKENS, allowance_of
from upturn.core.errors import InputError
from upturn.core.files import Json
from upturn.server.apis.reply import Reply
from upturn.server.asked import THINKING_FIELDS, Asked, has_images, has_tools, is_constrained
from upturn.server.completion import Completion
from upturn.server.holdout.ledgers import Ledgers
from upturn.server.policy import Policy, Treatment
from upturn.server.relay.choice import RelayChoice
from upturn.server.relay.episode import ChatEpisode, Observer
from upturn.server.relay.model import ServedModel, with_options
from upturn.server.relay.upstream import Upstream
from upturn.strategies.auto import Auto
from upturn.strategies.vote import Vote

_SAMPLING = {"temperature", "top_k", "top_p"}


@dataclass(frozen=True)
class Relay:
    upstream: Upstream
    recipe: Recipe  # only what was set on purpose applies
    policy: Policy
    ledgers: Ledgers
    verifier: Verifier

    async def completion(self, fields: Json, asked: Asked, reply: Reply) -> Completion:
        name, listing = await self.upstream.resolve(asked.model)
        model = await self.upstream.model(name, listing)
        if asked.upturn.draft_ids:
            raise InputError("upturn.draft_ids needs a server that has trained heads.")
        fields = self._with_defaults({**fields, "model": name}, asked, model)
        ledger = self.ledgers.of(model.name, model.origin) if listing else self.ledgers.unlisted()
        is_structured = has_tools(fields) or is_constrained(fields) or has_images(fields)
        can_probe = not model.why_no_probes(fields)
        treatment = self.policy.treatment(asked, ledger, is_structured, can_probe)
        if treatment.is_judged and not (treatment.is_chat or is_structured):
            fields = _with_suffix(fields, self.recipe.prompt_suffix)
        fields, thinks = self._with_thinking(fields, asked, model, treatment)
        share = self.policy.request_tokens // asked.n
        limit = asked.max_tokens or self.recipe.max_tokens
        budget = _budget(limit, share, treatment)
        recipe = self.recipe.model_copy(update={"max_tokens": limit, "thinking": thinks})

        def episode(index: int, observer: Observer) -> ChatEpisode:
            # As llama.cpp and vLLM seed the choices of one request.
            own = fields | ({"seed": asked.seed + index} if asked.seed not in (None, -1) else {})
            is_short = False if has_tools(fields) else treatment.has_short_answer
            same = self.verifier.same
            return ChatEpisode(model, own, recipe, same, observer, (budget, share), is_short)

        choices = [
            RelayChoice(index, reply, treatment, asked.upturn, partial(episode, index))
            for index in range(asked.n)
        ]
        return Completion(treatment, ledger, choices)

    def _with_defaults(self, fields: Json, asked: Asked, model: ServedModel) -> Json:
        recipe = self.recipe
        given = recipe.model_dump(include=recipe.model_fields_set & _SAMPLING)
        fields |= {name: value for name, value in given.items() if fields.get(name) is None}
        if recipe.template_options:
            fields = with_options(fields, recipe.template_options | asked.chat_template_kwargs)
        fields.pop("upturn", None)
        if asked.n > 1:
            del fields["n"]
        # A server that we do not know may refuse any field that it does not.
        return {**fields, "messages": asked.messages} if model.renders else fields

    def _with_thinking(
        self, fields: Json, asked: Asked, model: ServedModel, treatment: Treatment
    ) -> tuple[Json, bool | None]:
        """In the upstream's own spelling. A budget that we do not keep is left for it to read."""
        if not (model.renders and asked.upturn.enabled):
            return fields, None
        thinks = self.recipe.thinking if asked.thinks is None else asked.thinks
        strategy, effort = treatment.strategy, asked.effort
        if isinstance(strategy, Auto) and model.way_to_end(fields):
            fields = {name: value for name, value in fields.items() if name not in THINKING_FIELDS}
            effort = effort or strategy.effort
        if effort and thinks is not False:
            fields = model.with_effort(fields, effort)
        return model.switched(fields, True) if thinks and model.switch else fields, thinks


def _budget(asked: int | None, share: int, treatment: Treatment) -> int:
    """Of one trace. `share` is what the choice may generate in all."""
    strategy = treatment.strategy
    if allowance_of(strategy, sys.maxsize) != sys.maxsize:  # it draws several, or probes besides
        at_once = strategy.samples if isinstance(strategy, Vote) else 1
        share = (share - PROBE_TOKENS) // (3 if asked else at_once + 2)
    if share < 1:
        raise InputError("n: a request may generate too few tokens for so many choices.")
    return min(asked or share, share)


def _with_suffix(fields: Json, suffix: str) -> Json:
    *earlier, last = fields["messages"]
    if not (suffix and last.get("role") == "user" and last.get("content")):
        return fields
    content = last["content"]
    content = content + (suffix if isinstance(content, str) else [{"type": "text", "text": suffix}])
    return {**fields, "messages": [*earlier, {**last, "content": content}]}
