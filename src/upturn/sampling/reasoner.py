"""The frozen model that writes: whole rollouts, and new endings for their cuts."""

import copy
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from statistics import fmean
from typing import Any

from upturn.common.hashing import digest
from upturn.config import Recipe
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Chunk, FinishReason, Request, Sampling, TokenIds
from upturn.errors import InputError
from upturn.method.actions import Action, turn_actions
from upturn.method.cuts import Boundary, Transcript, evenly
from upturn.tasks.extract import Answer, Source, extract
from upturn.text.chat import Chat, Messages, Turn

log = logging.getLogger(__name__)

# No tokenizer that we know packs more characters than this into a token of ordinary text.
MAX_CHARS_PER_TOKEN = 32
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_FORCED_ANSWER = re.compile(r"\s*\S.*?(?:\n|\.\s)")


@dataclass(frozen=True)
class Prompt:
    question: str  # the user's last message
    ids: TokenIds
    ids_without_thinking: TokenIds


@dataclass(frozen=True)
class Generation:
    """Sampled tokens, as text, with the answer that they end on."""

    sample: int
    token_ids: TokenIds
    logprobs: tuple[float, ...] | None  # of the tokens that were sampled, not of inserted ones
    finish_reason: FinishReason
    transcript: Transcript
    answer: str | None
    answer_end: int | None  # token_ids[:answer_end] ends with the answer's last token
    answer_source: Source

    @property
    def mean_logprob(self) -> float | None:
        return fmean(self.logprobs) if self.logprobs else None

    @property
    def num_text_tokens(self) -> int:
        return len(self.transcript.pieces)

    def as_chunk(self) -> Chunk:
        return Chunk(self.sample, self.token_ids, self.logprobs, self.finish_reason)

    def record(self, start: int = 0) -> dict[str, Any]:
        """For the audit, from token `start` on."""
        return {
            "sample": self.sample,
            "token_ids": self.token_ids[start:],
            "text": self.transcript.text_from(start),
            "finish_reason": self.finish_reason,
            "answer": self.answer,
            "answer_source": self.answer_source,
        }


@dataclass(frozen=True)
class Rollout:
    prompt_ids: TokenIds
    generation: Generation
    boundaries: list[Boundary]
    actions: list[Action]  # the paper's, one for each boundary
    why_no_action: str | None
    num_readable: int  # tokens before the first ID that the vocabulary lacks


class Reasoner:
    """Turns questions and actions into requests, and an engine's samples into rollouts."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe, sampling_seed: int) -> None:
        self.checkpoint = checkpoint
        self.chat = Chat(checkpoint.tokenizer, recipe.template_options, recipe.thinking)
        if recipe.thinking and not self.chat.thinking.opened_by:
            log.warning("The template of %s has no thinking to turn on.", checkpoint.name)
        self._follow(recipe)
        self._seed = sampling_seed
        self._stop_ids = checkpoint.stop_ids
        # Embedding tables are padded beyond the tokenizer, and a model can sample the padding.
        self._vocabulary_size = len(checkpoint.tokenizer)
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
        self.turns(())  # so that a template that cannot give them is refused now

    def turns(self, prompt_ids: TokenIds) -> list[Turn]:
        """The turn of the recipe's instruction, then those of any further ones."""
        instructions = self.recipe.instruction, *self.recipe.more_instructions
        return [self.chat.turn(text, prompt_ids) for text in instructions]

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

    def allows(self, rollout: Rollout, action: Action) -> bool:
        room = self.context - len(rollout.prompt_ids)
        return action.cut <= rollout.num_readable and action.fits(room)

    def rollout_request(self, prompt_ids: TokenIds, samples: Sequence[int]) -> Request:
        return self._request(prompt_ids, self.budget(prompt_ids), samples, prompt_ids)

    def ending_request(self, rollout: Rollout, action: Action, samples: Sequence[int]) -> Request:
        prompt_ids = action.prompt_ids(rollout.prompt_ids, rollout.generation.token_ids)
        return self._request(prompt_ids, action.budget, samples, rollout.prompt_ids)

    def states_an_answer(self, rollout: Rollout, cut: int) -> bool:
        """Whether a reader of the text before a cut is given an answer."""
        transcript = rollout.generation.transcript
        text, in_think = transcript.text_before(cut), transcript.starts_in_think
        answer = extract(text, "final", in_think, self.chat.thinking)
        return answer is not None and answer.source != "guessed"

    def unfinished(
        self, prompt_ids: TokenIds, so_far: Chunk, pieces: Sequence[str], has_turn: bool = False
    ) -> Rollout:
        """It has no answer, and `pieces` saves decoding it again at every checkpoint."""
        transcript = self._transcript(prompt_ids, pieces, has_turn)
        ids = so_far.token_ids
        generation = Generation(
            so_far.sample, ids, so_far.logprobs, "length", transcript, None, None, "none"
        )
        return Rollout(prompt_ids, generation, [], [], None, self._num_readable(ids))

    def unfinished_ending(
        self, rollout: Rollout, action: Action, so_far: Chunk, pieces: Sequence[str]
    ) -> Rollout:
        before = rollout.generation
        kept = before.token_ids[: action.cut]
        inserted = self.chat.pieces(action.inserted_ids, kept[-8:])
        return self.unfinished(
            rollout.prompt_ids,
            Chunk(so_far.sample, kept + action.inserted_ids + so_far.token_ids),
            [*before.transcript.pieces[: action.cut], *inserted, *pieces],
            before.transcript.has_turn or action.new_turn,
        )

    def rollout(self, prompt_ids: TokenIds, whole: Chunk, end_known: bool = True) -> Rollout:
        """Without `end_known`, the sample's stop token is ours and not the model's."""
        find_answer = partial(self._answer_of_rollout, end_known=end_known)
        generation = self._generation(prompt_ids, whole, find_answer)
        turn = self.turns(prompt_ids)[0]
        num_readable = self._num_readable(whole.token_ids)
        found = generation.transcript.boundaries(self.recipe.cut_unit)
        readable = {b.index: b for b in found if b.index <= num_readable}
        room, budget = self.context - len(prompt_ids), self.budget(prompt_ids)
        usable = turn_actions(list(readable.values()), turn, budget, room)
        boundaries = evenly([readable[action.cut] for action in usable], self.recipe.max_cuts)
        why_no_action = None
        if not found:
            why_no_action = "no_paragraph_break"
        elif not readable:
            why_no_action = "unknown_token"
        elif not usable:
            why_no_action = "no_room_for_turn"
        actions = turn_actions(boundaries, turn, budget, room)
        return Rollout(prompt_ids, generation, boundaries, actions, why_no_action, num_readable)

    def given(self, prompt_ids: TokenIds, response: str | Sequence[int]) -> Rollout:
        """A response that the caller already has. Text counts as finished; IDs, if they stop."""
        if isinstance(response, str):
            ids = (*self.chat.response_ids(response), self._stop_ids[-1])
        else:
            ids = tuple(response)
        if not 0 < len(ids) <= (budget := self.budget(prompt_ids)):
            raise InputError(f"The response has {len(ids)} tokens, and max_tokens is {budget}.")
        if not all(0 <= token < self.checkpoint.config.vocab_size for token in ids):
            raise InputError("The response holds a token ID outside the model's vocabulary.")
        reason: FinishReason = "stop" if ids[-1] in self._stop_ids else "length"
        return self.rollout(prompt_ids, Chunk(0, ids, None, reason), not isinstance(response, str))

    def ending(self, rollout: Rollout, action: Action, suffix: Chunk) -> Rollout:
        """What an action leads to: the kept tokens, the inserted ones and the suffix."""
        if action.start == 0:
            return self.rollout(rollout.prompt_ids, suffix)
        before = rollout.generation
        ids = action.prompt_ids((), before.token_ids) + suffix.token_ids
        logprobs = (
            before.logprobs and suffix.logprobs and before.logprobs[: action.cut] + suffix.logprobs
        )

        def find_answer(transcript: Transcript, stopped: bool) -> Answer | None:
            text, start = transcript.text, len(transcript.text_before(action.start))
            in_think = action.ending_in_think
            if action.name == "force":  # the model may run on after the answer that was forced
                end = _FORCED_ANSWER.match(text, start)
                text, stopped = (text[: end.end()], True) if end else (text, stopped)
                start, in_think = len(transcript.text_before(action.cut)), action.cut_in_think
            elif not action.new_turn:
                in_think = transcript.boundary_at(action.start).in_think
            # An ending answers for itself: nothing in the kept text counts.
            answer = stopped and extract(
                text[start:], self.recipe.extractor, in_think, self.chat.thinking, stopped=True
            )
            return replace(answer, end=start + answer.end) if answer else None

        whole = Chunk(suffix.sample, ids, logprobs, suffix.finish_reason)
        generation = self._generation(
            rollout.prompt_ids, whole, find_answer, before.transcript.has_turn or action.new_turn
        )
        return Rollout(rollout.prompt_ids, generation, [], [], None, self._num_readable(ids))

    def _num_readable(self, token_ids: TokenIds) -> int:
        if max(token_ids, default=0) < self._vocabulary_size:  # asked of every checkpoint
            return len(token_ids)
        return next(i for i, token in enumerate(token_ids) if token >= self._vocabulary_size)

    def _answer_of_rollout(
        self, transcript: Transcript, stopped: bool, end_known: bool = True
    ) -> Answer | None:
        """An unfinished trace has no answer, whatever numbers it holds."""
        if not stopped:
            return None
        return extract(
            transcript.text,
            self.recipe.extractor,
            transcript.starts_in_think,
            self.chat.thinking,
            end_known,
        )

    def _request(
        self, prompt_ids: TokenIds, budget: int, samples: Sequence[int], question_ids: TokenIds
    ) -> Request:
        group = digest(question_ids)[:16]
        return Request(
            prompt_ids, budget, samples, self.sampling, self._seed, self._stop_ids, group
        )

    def _transcript(
        self, prompt_ids: TokenIds, pieces: Sequence[str], has_turn: bool
    ) -> Transcript:
        return Transcript(pieces, self.chat.opens_think(prompt_ids), self.chat.thinking, has_turn)

    def _generation(
        self,
        prompt_ids: TokenIds,
        whole: Chunk,
        find_answer: Callable[[Transcript, bool], Answer | None],
        has_turn: bool = False,
    ) -> Generation:
        assert whole.finish_reason
        stopped = whole.finish_reason == "stop"
        pieces = self.chat.pieces(whole.token_ids[:-1] if stopped else whole.token_ids)
        transcript = self._transcript(prompt_ids, pieces, has_turn)
        answer = find_answer(transcript, stopped)
        return Generation(
            whole.sample,
            whole.token_ids,
            whole.logprobs,
            whole.finish_reason,
            transcript,
            answer.text if answer else None,
            transcript.tokens_for(answer.end) if answer else None,
            answer.source if answer else "none",
        )
