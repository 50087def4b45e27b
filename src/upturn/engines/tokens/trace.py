"""A trace as token IDs, and how one is made of an engine's sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Self

from upturn.answers.extract import Answer, before_the_cut
from upturn.core.episode import Ending, Trace
from upturn.core.errors import InputError
from upturn.engines.protocol import Chunk, FinishReason, TokenIds
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.transcript import Boundary, Transcript

if TYPE_CHECKING:
    from upturn.engines.tokens.actions import Action

CONTEXT_TOKENS = 8  # enough for a tokenizer to spell the next one
_ENDINGS: dict[str | None, Ending] = {"stop": "finished", "length": "cut_off", None: "stopped"}


@dataclass(eq=False, kw_only=True)
class TokenTrace(Trace):
    prompt_ids: TokenIds
    sample: int
    token_ids: TokenIds
    logprobs: tuple[float, ...] | None  # of the tokens that were sampled, not of inserted ones
    transcript: Transcript
    num_readable: int  # tokens before the first ID that the vocabulary lacks
    answer_end: int | None = None  # token_ids[:answer_end] ends with the answer's last token
    parent: TokenTrace | None = None
    action: Action | None = None  # what was done to the parent
    lead: Sequence[str] = ()  # what a reader gets for its first tokens; an inserted turn has none
    number: int = 0  # among its episode's writings, of the one that it is or begins

    @property
    def shown(self) -> Sequence[str]:
        return [*self.lead, *self.transcript.pieces[len(self.lead) :]]

    @property
    def text(self) -> str:
        return "".join(self.shown) if self.lead else self.transcript.text

    @property
    def mean_logprob(self) -> float | None:
        return fmean(self.logprobs) if self.logprobs else None

    @property
    def thinking_tokens(self) -> int | None:
        return self.transcript.thinking_tokens

    @property
    def finish_reason(self) -> FinishReason:
        is_answered = self.ending == "forced" and self.answer
        return "stop" if self.ending == "finished" or is_answered else "length"

    @property
    def start(self) -> int:
        """Where the tokens that were written for it begin."""
        return self.action.start if self.action else 0

    @property
    def end(self) -> Boundary:
        return self.transcript.boundary_at(len(self.transcript.pieces))

    def take(self, answer: Answer | None, offset: int = 0) -> Self:
        """It was found in the text from character `offset` on."""
        if answer:
            self.answer, self.answer_source = answer.text, answer.source
            self.answer_end = self.transcript.tokens_for(offset + answer.end)
        return self

    def sampled_before(self, cut: int) -> int:
        """How many of its first tokens the model wrote, as opposed to inserted ones."""
        if not (self.parent and self.action):
            return cut
        return self.parent.sampled_before(min(cut, self.action.cut)) + max(0, cut - self.start)


def draft_of(
    reasoner: Reasoner, prompt_ids: TokenIds, sample: Chunk, pieces: Sequence[str] | None = None
) -> TokenTrace:
    """A beginning comes with its tokens' `pieces` of text, which saves decoding it again.

    No stray number in an unfinished trace is its answer.
    """
    trace = _trace(reasoner, prompt_ids, sample, pieces)
    in_think, extractor = trace.transcript.starts_in_think, reasoner.recipe.extractor
    if trace.ending == "finished":
        return trace.take(reasoner.answer_in(trace.text, in_think))
    if trace.ending == "cut_off":
        return trace.take(before_the_cut(trace.text, extractor, in_think, reasoner.chat.thinking))
    return trace


def given_draft(
    reasoner: Reasoner, prompt_ids: TokenIds, response: str | Sequence[int]
) -> TokenTrace:
    """A response that the caller already has. Text counts as finished; IDs, if they stop."""
    stop_ids, size = reasoner.checkpoint.stop_ids, reasoner.checkpoint.settings.get("vocab_size")
    if isinstance(response, str):
        ids = (*reasoner.chat.response_ids(response), stop_ids[-1])
    else:
        ids = tuple(response)
    if not 0 < len(ids) <= (budget := reasoner.budget(prompt_ids)):
        raise InputError(f"The response has {len(ids)} tokens, and max_tokens is {budget}.")
    if not all(0 <= token < (size or reasoner.vocabulary_size) for token in ids):
        raise InputError("The response holds a token ID outside the model's vocabulary.")
    sample = Chunk(0, ids, None, "stop" if ids[-1] in stop_ids else "length")
    if not isinstance(response, str):
        return draft_of(reasoner, prompt_ids, sample)
    # The stop token is ours, so the model may not have meant to end inside its thinking.
    trace = _trace(reasoner, prompt_ids, sample, None)
    return trace.take(reasoner.answer_in(trace.text, trace.transcript.starts_in_think, False))


def ending_of(
    reasoner: Reasoner,
    parent: TokenTrace,
    action: Action,
    suffix: Chunk,
    pieces: Sequence[str] | None = None,
) -> TokenTrace:
    """What an action leads to: the kept tokens, the inserted ones and the suffix."""
    kept, logprobs = parent.token_ids[: action.cut], None
    if pieces is not None:
        inserted = reasoner.chat.pieces(action.inserted_ids, kept[-CONTEXT_TOKENS:])
        pieces = [*parent.transcript.pieces[: action.cut], *inserted, *pieces]
    elif suffix.logprobs and (parent.logprobs or not action.start):
        logprobs = (parent.logprobs or ())[: action.cut] + suffix.logprobs
    ids = kept + action.inserted_ids + suffix.token_ids
    whole = Chunk(suffix.sample, ids, logprobs, suffix.finish_reason)
    trace = _trace(reasoner, parent.prompt_ids, whole, pieces, action.leaves_a_turn(parent))
    trace.thinks, trace.parent, trace.action = parent.thinks, parent, action
    return trace if pieces is not None else action.answered(reasoner, trace)


def _trace(
    reasoner: Reasoner,
    prompt_ids: TokenIds,
    sample: Chunk,
    pieces: Sequence[str] | None,
    has_turn: bool = False,
) -> TokenTrace:
    chat, ids, size = reasoner.chat, sample.token_ids, reasoner.vocabulary_size
    if pieces is None:
        pieces = chat.pieces(ids[:-1] if sample.finish_reason == "stop" else ids)
    # Embedding tables are padded beyond the tokenizer, and a model can sample the padding.
    unknown = (i for i, token in enumerate(ids) if token >= size)
    return TokenTrace(
        tokens=len(ids),
        ending=_ENDINGS[sample.finish_reason],
        thinks=False,
        answer=None,
        answer_source="none",
        prompt_ids=prompt_ids,
        sample=sample.sample,
        token_ids=ids,
        logprobs=sample.logprobs,
        transcript=Transcript(pieces, chat.opens_think(prompt_ids), chat.thinking, has_turn),
        num_readable=len(ids) if max(ids, default=0) < size else next(unknown),
    )
