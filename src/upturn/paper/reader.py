"""The encoder's features of a rollout: one for each cut, and a few for the gate."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from upturn.core.config import QWEN2_ENCODER, SMOL_ENCODER, Recipe
from upturn.core.errors import InputError
from upturn.engines.local import hardware
from upturn.engines.local.checkpoint import LocalCheckpoint
from upturn.engines.protocol import TokenIds
from upturn.engines.tokens.backend import Backend
from upturn.engines.tokens.trace import TokenTrace
from upturn.paper.cuts import Rollout
from upturn.paper.encoder import SUMMARIES, Encoder
from upturn.paper.stored_features import read_once

CUDA_CONTEXT_BYTES = 2**30  # what a process holds of a GPU before it has loaded anything
# A small relative that shares the reasoner's vocabulary. Any other reasoner is its own encoder,
# with this many layers: of SmolLM3-3B, they are about the paper's 0.6B.
OWN_ENCODER_LAYERS = 8
_FAMILY_ENCODERS = {
    r"HuggingFaceTB/SmolLM2-1\.7B-Instruct": SMOL_ENCODER,
    r"Qwen/Qwen2\.5-[\d.]+B-Instruct": QWEN2_ENCODER,
    r"Qwen/Qwen3-[\d.]+B": "Qwen/Qwen3-0.6B",
}


def relative_of(model: str) -> str | None:
    name = model.partition("@")[0]
    return next((e for family, e in _FAMILY_ENCODERS.items() if re.fullmatch(family, name)), None)


@dataclass(frozen=True)
class Features:
    cuts: torch.Tensor  # (C, d), a row for each of the rollout's actions
    named: dict[str, torch.Tensor]  # "answer" if there is one, the summaries (d,), "logprob" (1,)
    encoder_tokens: int


class Reader:
    """A backend's encoder. It reads the reasoner's own IDs, unless it is aligned by characters."""

    def __init__(self, backend: Backend, recipe: Recipe) -> None:
        """Pins the encoder in the backend's recipe. `recipe` names the model as the user did."""
        reasoner, trusted = backend.reasoner, backend.runtime.trust_remote_code
        separate, layers = recipe.encoder or relative_of(recipe.model), recipe.encoder_layers
        files = LocalCheckpoint.open(separate or recipe.model, trusted)
        if files.can_end_early and not (layers or separate):
            layers = min(OWN_ENCODER_LAYERS, files.config.num_hidden_layers)
        self._device = hardware.choose_device(backend.runtime.device)
        self.encoder = Encoder(files, self._device, layers, recipe.encoder_int8)
        self._backend, self._tokenizer = backend, files.tokenizer
        self._respell = reasoner.chat if recipe.encoder_alignment == "characters" else None
        # So that a template that has no turns is refused now.
        reasoner.chat.turn(recipe.instruction)
        if not self._respell:
            theirs = reasoner.checkpoint
            if not theirs.tokenizer.vocabulary.items() <= files.tokenizer.vocabulary.items():
                raise InputError(
                    f"The encoder {files.name} does not share the vocabulary of {theirs.name}. "
                    'Choose another, or set encoder_alignment = "characters".'
                )
            if files.cached_context < reasoner.context:
                reasoner.limit_context(files.cached_context, files.name)
        pinned = backend.recipe.but({"encoder": files.pinned, "encoder_layers": layers})
        backend.reasoner = reasoner.following(pinned)
        backend.companions.append(self)

    def gpu_bytes(self, tokens: int) -> int:
        on_gpu = self._device.type == "cuda"
        return self.encoder.memory_bytes(tokens) + CUDA_CONTEXT_BYTES if on_gpu else 0

    def warm_up(self, trace: TokenTrace) -> None:
        self.read([Rollout(self._backend.reasoner, trace)])

    def close(self) -> None:
        self.encoder.close()

    def read(self, rollouts: Sequence[Rollout]) -> list[Features]:
        """The rollouts share one prompt."""
        prompt_ids = rollouts[0].trace.prompt_ids
        if self._respell:
            prompt_ids = tuple(self._tokenizer.encode(self._respell.decode(prompt_ids)))
        wanted = [self._response(rollout) for rollout in rollouts]
        for ids, _ in wanted:
            if len(prompt_ids) + len(ids) > self.encoder.checkpoint.cached_context:
                raise InputError(
                    f"The encoder needs {len(prompt_ids) + len(ids)} tokens for a response, and "
                    f"its context is {self.encoder.checkpoint.cached_context}. Lower --max-tokens."
                )
        backend = self._backend
        vectors, _ = read_once(self.encoder, backend.store, backend.meter, prompt_ids, wanted)
        features = []
        for rollout, rows, (ids, _) in zip(rollouts, vectors, wanted, strict=True):
            states, num_cuts = torch.from_numpy(rows), len(rollout.actions)
            rest = states[num_cuts:].clone()  # a view would keep every cut's feature in memory
            named = dict(zip(SUMMARIES, rest[-len(SUMMARIES) :], strict=True))
            if len(rest) > len(SUMMARIES):
                named["answer"] = rest[0]
            logprob = rollout.trace.mean_logprob
            # Never torch's default precision, which changes while another thread loads a model.
            named["logprob"] = states.new_tensor([torch.nan if logprob is None else logprob])
            features.append(Features(states[:num_cuts], named, len(prompt_ids + ids) if ids else 0))
        return features

    def _response(self, rollout: Rollout) -> tuple[TokenIds, list[int]]:
        """The encoder's IDs, and how many of them lie before each cut and up to the answer."""
        trace = rollout.trace
        cuts = [action.cut for action in rollout.actions]
        answer = trace.answer_end
        answers = [answer] if answer and answer <= trace.num_readable else []
        if not self._respell:
            return trace.token_ids[: trace.num_readable], cuts + answers

        # A paragraph at a time, so that a cut's tokens cannot depend on the text after it.
        transcript = trace.transcript
        offsets = [0, *(len(transcript.text_before(cut)) for cut in cuts), len(transcript.text)]
        ids: list[int] = []
        starts: list[int] = []  # the character at which each of the encoder's tokens begins
        for start, end in itertools.pairwise(offsets):
            encoding = self._tokenizer.backend.encode(
                transcript.text[start:end], add_special_tokens=False
            )
            ids += encoding.ids
            starts += [start + first for first, _ in encoding.offsets]
        ends = offsets[1:-1] + [len(transcript.text_before(answer)) for answer in answers]
        lengths = np.searchsorted(starts, ends).tolist()
        return tuple(ids), lengths
