"""The model that is asked: its prompts, its context, and the requests for its engine."""

import copy
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

from upturn.answers.extract import Answer, extract
from upturn.core.config import Recipe
from upturn.core.episode import Sampling
from upturn.core.errors import InputError
from upturn.core.hashing import digest
from upturn.engines.chat import Chat, Messages
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request, TokenIds

log = logging.getLogger(__name__)

# No tokenizer that we know packs more characters than this into a token of ordinary text.
MAX_CHARS_PER_TOKEN = 32
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Prompt:
    question: str  # the user's last message
    ids: TokenIds
    ids_without_thinking: TokenIds


class Reasoner:
    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, sampling_seed: int) -> None:
        self.checkpoint = checkpoint
        self.chat = Chat(checkpoint.tokenizer, recipe.template_options, recipe.thinking)
        if recipe.thinking and not self.chat.thinking.opened_by:
            log.warning("The template of %s has no thinking to turn on.", checkpoint.name)
        self._follow(recipe)
        self._seed = sampling_seed
        self.vocabulary_size = len(checkpoint.tokenizer)
        self.limit_context(checkpoint.context, checkpoint.name)

    def following(self, recipe: Recipe, sampling_seed: int | None = None) -> "Reasoner":
        """The same model and context, under other settings."""
        other = copy.copy(self)
        other._follow(recipe)
        other._seed = self._seed if sampling_seed is None else sampling_seed
        return other

    def _follow(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.sampling = Sampling(recipe.temperature, recipe.top_k, recipe.top_p)

    def limit_context(self, context: int, owner: str) -> None:
        self.context, self._context_owner = context, owner
        if (self.recipe.max_tokens or 0) >= context:
            raise InputError(
                f"A budget of {self.recipe.max_tokens} tokens leaves no room for a question in "
                f"the {context}-token context of {owner}. Lower --max-tokens."
            )

    def prompt(
        self,
        question: str | Messages,
        today: date | None = None,
        asked: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """`asked` are one request's template options."""
        ids = self.prompt_ids(question, today, True, asked)
        text = question if isinstance(question, str) else question[-1]["content"]
        if not self.chat.thinking.opened_by:
            return Prompt(text, ids, ids)
        direct = self.prompt_ids(question, today, False, asked)
        # The few tokens that turn thinking off may be what a full context has no room for.
        return Prompt(text, ids, direct if self._has_room(direct) else ids)

    def prompt_ids(
        self,
        question: str | Messages,
        today: date | None = None,
        thinking: bool = True,
        asked: Mapping[str, Any] | None = None,
    ) -> TokenIds:
        """Without `today`, a template that prints the date gets a fixed one."""
        messages = (
            [{"role": "user", "content": question}] if isinstance(question, str) else question
        )
        well_formed = all(
            isinstance(m, Mapping) and m.get("role") and isinstance(m.get("content"), str)
            for m in messages
        )
        if not (messages and well_formed and messages[-1]["role"] == "user"):
            raise InputError(
                "Messages each need a role and text content, and must end with the user's."
            )
        question = messages[-1]["content"]
        if not question.strip():
            raise InputError("The question is empty.")
        size = sum(len(message["content"]) for message in messages)
        if size > MAX_CHARS_PER_TOKEN * self.context:
            raise InputError(
                f"A question of {size} characters cannot fit the {self.context}-token "
                f"context of {self._context_owner}."
            )
        if any(_HALF_A_CHARACTER.search(message["content"]) for message in messages):
            raise InputError("The question holds half a character (a lone surrogate).")
        last = {"role": "user", "content": question + self.recipe.prompt_suffix}
        ids = self.chat.prompt_ids([*messages[:-1], last], today, thinking, asked)
        if thinking and len(ids) >= self.context:
            raise InputError(
                f"A prompt of {len(ids)} tokens fills the {self.context}-token context of "
                f"{self._context_owner}. Shorten it. The question begins {question[:40]!r}."
            )
        if thinking and not self._has_room(ids):
            raise InputError(
                f"A prompt of {len(ids)} tokens and a budget of {self.recipe.max_tokens} exceed "
                f"the {self.context}-token context of {self._context_owner}. Lower --max-tokens. "
                f"The question begins {question[:40]!r}."
            )
        return ids

    def _has_room(self, prompt_ids: TokenIds) -> bool:
        return len(prompt_ids) + (self.recipe.max_tokens or 1) <= self.context

    def budget(self, prompt_ids: TokenIds) -> int:
        """The most tokens that a response to this prompt may have."""
        return self.recipe.max_tokens or self.context - len(prompt_ids)

    def request(
        self, prompt_ids: TokenIds, samples: Sequence[int], begun: TokenIds = (), budget: int = 0
    ) -> Request:
        """For whole responses, or for `budget` more tokens of one that has `begun`."""
        budget, group = budget or self.budget(prompt_ids), digest(prompt_ids)[:16]
        stop_ids = self.checkpoint.stop_ids
        return Request(
            prompt_ids + begun, budget, samples, self.sampling, self._seed, stop_ids, group
        )

    def answer_in(self, text: str, in_think: bool, stopped: bool = True) -> Answer | None:
        return extract(text, self.recipe.extractor, in_think, self.chat.thinking, stopped)
