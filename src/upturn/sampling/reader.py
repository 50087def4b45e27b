"""The encoder's features of a rollout: one for each cut, and a few for the gate."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from upturn.common.hashing import digest
from upturn.common.meter import Meter
from upturn.engines.encoder import SUMMARIES, Encoder
from upturn.engines.protocol import TokenIds
from upturn.errors import InputError
from upturn.sampling.reasoner import Rollout
from upturn.storage.store import Store
from upturn.text.chat import Chat


@dataclass(frozen=True)
class Features:
    cuts: torch.Tensor  # (C, d), a row for each of the rollout's actions
    named: dict[str, torch.Tensor]  # "answer" if there is one, the summaries (d,), "logprob" (1,)
    encoder_tokens: int


class Reader:
    """Reads the reasoner's own IDs, unless `respell` is given: its chat, for another vocabulary."""

    def __init__(
        self, encoder: Encoder, store: Store | None, meter: Meter, respell: Chat | None = None
    ) -> None:
        self._encoder = encoder
        self._store = store
        self._meter = meter
        self._reasoner_chat = respell
        self._identity = encoder.identity
        self._tokenizer = encoder.checkpoint.tokenizer.backend_tokenizer

    def read(self, rollouts: Sequence[Rollout]) -> list[Features]:
        """The rollouts share one prompt."""
        prompt_ids = rollouts[0].prompt_ids
        if self._reasoner_chat:
            prompt_ids = self._encode(self._reasoner_chat.decode(prompt_ids))
        wanted = [self._response(rollout) for rollout in rollouts]
        keys = [
            digest(self._identity, SUMMARIES, prompt_ids, *response)[:32] for response in wanted
        ]
        width = self._encoder.width
        vectors: dict[str, np.ndarray] = {}
        missing = {}
        for key, (ids, lengths) in zip(keys, wanted, strict=True):
            if len(prompt_ids) + len(ids) > self._encoder.checkpoint.cached_context:
                raise InputError(
                    f"The encoder needs {len(prompt_ids) + len(ids)} tokens for a response, and "
                    f"its context is {self._encoder.checkpoint.cached_context}. Lower --max-tokens."
                )
            found = self._store.features(key, width) if self._store else None
            if not ids:
                found = np.zeros((len(SUMMARIES), width), "f")
            if found is None:
                missing[key] = ids, lengths
            else:
                vectors[key] = found
        if missing:
            stop_clock = self._meter.start("encoder")
            computed = self._encoder.read(prompt_ids, list(missing.values()))
            stop_clock()
            for key, rows in zip(missing, computed, strict=True):
                if self._store:
                    self._store.add_features(key, rows)
                vectors[key] = rows

        features = []
        for rollout, key, (ids, _) in zip(rollouts, keys, wanted, strict=True):
            states, num_cuts = torch.from_numpy(vectors[key]), len(rollout.actions)
            rest = states[num_cuts:].clone()  # a view would keep every cut's feature in memory
            named = dict(zip(SUMMARIES, rest[-len(SUMMARIES) :], strict=True))
            if len(rest) > len(SUMMARIES):
                named["answer"] = rest[0]
            logprob = rollout.generation.mean_logprob
            # Never torch's default precision, which changes while another thread loads a model.
            named["logprob"] = states.new_tensor([torch.nan if logprob is None else logprob])
            features.append(Features(states[:num_cuts], named, len(prompt_ids + ids) if ids else 0))
        return features

    def _response(self, rollout: Rollout) -> tuple[TokenIds, list[int]]:
        """The encoder's IDs, and how many of them lie before each cut and up to the answer."""
        generation = rollout.generation
        cuts = [action.cut for action in rollout.actions]
        answer = generation.answer_end
        answers = [answer] if answer and answer <= rollout.num_readable else []
        if not self._reasoner_chat:
            return generation.token_ids[: rollout.num_readable], cuts + answers

        # A paragraph at a time, so that a cut's tokens cannot depend on the text after it.
        transcript = generation.transcript
        offsets = [0, *(len(transcript.text_before(cut)) for cut in cuts), len(transcript.text)]
        ids: list[int] = []
        starts: list[int] = []  # the character at which each of the encoder's tokens begins
        for start, end in itertools.pairwise(offsets):
            encoding = self._tokenizer.encode(transcript.text[start:end], add_special_tokens=False)
            ids += encoding.ids
            starts += [start + first for first, _ in encoding.offsets]
        ends = offsets[1:-1] + [len(transcript.text_before(answer)) for answer in answers]
        lengths = np.searchsorted(starts, ends).tolist()
        return tuple(ids), lengths

    def _encode(self, text: str) -> TokenIds:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)
