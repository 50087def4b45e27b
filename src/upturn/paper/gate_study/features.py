"""The encoder's feature of each response's answer."""

import logging
from collections.abc import Sequence

import torch

from upturn.core.errors import InputError
from upturn.core.meter import Meter
from upturn.core.progress import stage
from upturn.engines.chat import Chat
from upturn.engines.protocol import TokenIds
from upturn.engines.store.database import Store
from upturn.lab.questions.responses import Labelled
from upturn.paper.encoder import Encoder
from upturn.paper.stored_features import FeatureArchive, read_once

log = logging.getLogger(__name__)


class AnswerReader:
    """A file has no token IDs, so the encoder gets each text in its own template and tokens.

    Of a response that is too long for `context`, it reads the question and the end.
    """

    def __init__(self, encoder: Encoder, responses: Sequence[Labelled], context: int) -> None:
        self._encoder, chat = encoder, Chat(encoder.checkpoint.tokenizer)
        self._ids: list[tuple[TokenIds, TokenIds]] = []
        self.shortened: list[bool] = []
        for response in responses:
            assert response.answer
            prompt_ids = chat.prompt_ids([{"role": "user", "content": response.question.text}])
            if (room := context - len(prompt_ids)) < 1:
                raise InputError(
                    f"{response.place}: its question of {len(prompt_ids)} tokens fills the "
                    f"{context} that the encoder reads."
                )
            ids = chat.response_ids(response.text[: response.answer.end])
            self._ids.append((prompt_ids, ids[-room:]))
            self.shortened.append(len(ids) > room)
        self.tokens = sum(len(prompt_ids) + len(ids) for prompt_ids, ids in self._ids)
        if any(self.shortened):
            log.warning(
                "%d responses are longer than %d tokens. The encoder reads their question and end.",
                sum(self.shortened),
                context,
            )

    def read(self, store: Store | FeatureArchive, meter: Meter) -> torch.Tensor:
        """(n, d). One response at a time, so that a kill loses no more than one."""
        features = []
        with stage("Reading", self.tokens, meter):
            for prompt_ids, ids in self._ids:
                [rows], new = read_once(
                    self._encoder, store, meter, prompt_ids, [(ids, [len(ids)])]
                )
                size = len(prompt_ids) + len(ids)
                meter.count(new * size, new, work=new * size, free=(1 - new) * size)
                features.append(torch.from_numpy(rows[0]))
        return torch.stack(features)
