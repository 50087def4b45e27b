"""One response on its way through the corrector: what was tried, what stands, what it cost."""

from dataclasses import replace

from upturn.method.actions import Action
from upturn.method.chat import Chat
from upturn.policy import Options
from upturn.reader import Features
from upturn.reasoner import Rollout
from upturn.response import Response, Round, Usage


class Attempt:
    def __init__(
        self, chat: Chat, rollout: Rollout, features: Features, score: float, allowance: int
    ) -> None:
        self._chat = chat
        self.rollout = rollout
        self.features = features
        self.score: float | None = score  # of the answer that stands
        self.options: Options = {}
        self._allowance = allowance
        self._standing = replace(uncorrected(rollout), gate_score=score)
        self._rounds: list[Round] = []
        self._encoder_tokens = features.encoder_tokens
        self._reason: str | None = None

    @property
    def tokens_left(self) -> int:
        return self._allowance - self._generated_tokens()

    def has_tried(self, action: Action) -> bool:
        return any((each.action, each.cut) == (action.name, action.cut) for each in self._rounds)

    def stop(self, reason: str) -> None:
        self._reason = self._reason or reason

    def add(
        self,
        action: Action,
        ending: Rollout,
        score: float | None,
        encoder_tokens: int,
        keep_better: bool,
    ) -> None:
        before, after = self.rollout.generation.transcript, ending.generation
        rejected = keep_better and (score or 0) <= (self.score or 0)
        tried = Round(
            action=action.name,
            cut=action.cut,
            turn_ids=list(action.inserted_ids),
            suffix_ids=list(after.token_ids[action.start :]),
            kept_text=before.text_before(action.cut),
            dropped_text=before.text_from(action.cut),
            turn_text=self._chat.decode(action.inserted_ids),
            suffix_text=after.transcript.text_from(action.start),
            answer=after.answer,
            gate_score=score,
            accepted=not rejected,
        )
        self._rounds.append(tried)
        self._encoder_tokens += encoder_tokens
        if rejected:
            self.stop("correction_rejected")
            return
        self.score = score
        self._standing = replace(
            self._standing,
            text="".join(lead_in(self._chat, self.rollout, action)) + tried.suffix_text,
            answer=after.answer,
            answer_source=after.answer_source,
            finish_reason=after.finish_reason,
            corrected=True,
            action=action.name,
            cut=action.cut,
            turn_ids=tried.turn_ids,
            suffix_ids=tried.suffix_ids,
        )

    def response(self) -> Response:
        standing, transcript = self._standing, self.rollout.generation.transcript
        generated = self._generated_tokens()
        shown = (standing.cut or 0) + len(standing.suffix_ids or standing.original_ids)
        return replace(
            standing,
            reason=None if standing.corrected else self._reason,
            rounds=self._rounds,
            options=[
                {
                    "action": action.name,
                    "cut": action.cut,
                    "character": len(transcript.text_before(action.cut)),
                    "value": value,
                }
                for action, value in self.options.items()
            ],
            usage=Usage(
                prompt_tokens=len(standing.prompt_ids) + sum(len(r.turn_ids) for r in self._rounds),
                generated_tokens=generated,
                dropped_tokens=generated - shown,
                encoder_tokens=self._encoder_tokens,
            ),
        )

    def _generated_tokens(self) -> int:
        return len(self._standing.original_ids) + sum(len(r.suffix_ids) for r in self._rounds)


def lead_in(chat: Chat, rollout: Rollout, action: Action) -> list[str]:
    """The pieces of a corrected response's text, up to its new ending."""
    kept = rollout.generation.transcript.pieces[: action.cut]
    if not action.new_turn:
        return [*kept, chat.decode(action.inserted_ids)]
    # The turn is left out, but think blocks must still pair up.
    closing, opening = chat.thinking.closing_text, chat.thinking.opening_text
    return [*kept, closing * action.cut_in_think + opening * action.ending_in_think]


def uncorrected(rollout: Rollout) -> Response:
    generation = rollout.generation
    return Response(
        text=generation.transcript.text,
        answer=generation.answer,
        answer_source=generation.answer_source,
        finish_reason=generation.finish_reason,
        prompt_ids=list(rollout.prompt_ids),
        original_ids=list(generation.token_ids),
        original_answer=generation.answer,
        original_finish_reason=generation.finish_reason,
        mean_logprob=generation.mean_logprob,
        usage=Usage(len(rollout.prompt_ids), len(generation.token_ids)),
    )
