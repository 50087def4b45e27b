"""The reasoner, its engine and the encoder, checked against each other and wired to the store."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from upturn.common.meter import Meter
from upturn.config import OWN_ENCODER_LAYERS, THINKING_REASONER, Recipe, Runtime
from upturn.engines import hardware
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.encoder import Encoder
from upturn.engines.protocol import Engine, TokenIds
from upturn.engines.select import check_engine, open_engine
from upturn.errors import InputError
from upturn.method.actions import Action
from upturn.sampling.defaults import settings_for
from upturn.sampling.reader import Reader
from upturn.sampling.reasoner import Reasoner, Rollout
from upturn.sampling.stream import Source
from upturn.storage.archive import Archive
from upturn.storage.calibration import SavedCalibration
from upturn.storage.heads import SavedHeads
from upturn.storage.samples import Samples
from upturn.storage.store import Store
from upturn.tasks.verify import Verifier

log = logging.getLogger(__name__)

INSERTED_TOKENS = 1024  # room for turns and probes, which no budget counts
CUDA_CONTEXT_BYTES = 2**30  # what a process holds of a GPU before it has loaded anything


class Models:
    """Making one checks all that needs no weights. `connect` makes it ready to generate."""

    def __init__(self, recipe: Recipe, runtime: Runtime, with_encoder: bool = True) -> None:
        check_engine(runtime)
        self.meter = Meter()
        self.runtime = runtime
        self.verifier = Verifier()
        self.encoder: Encoder | None = None
        self._reader: Reader | None = None
        self.longest_prompt: int | None = None  # where all questions are known beforehand
        self._resources = ExitStack()
        reasoner = Checkpoint.open(recipe.model, runtime.trust_remote_code)
        self.recipe = recipe.model_copy(update={"model": reasoner.pinned})
        self.reasoner = Reasoner(reasoner, self.recipe, runtime.sampling_seed)
        if with_encoder:
            self._add_encoder(recipe, reasoner)

    @classmethod
    def without_heads(
        cls, settings: Mapping[str, Any], runtime: Runtime, fitted: SavedCalibration | None = None
    ) -> Self:
        """What `settings` and a calibration leave open, the model decides. There is no encoder."""
        check_engine(runtime)
        settings = {"model": THINKING_REASONER, **(fitted.asking if fitted else {}), **settings}
        asked = Recipe().but(settings)
        checkpoint = Checkpoint.open(asked.model, runtime.trust_remote_code)
        recipe = Recipe().but({**settings_for(checkpoint), **settings})
        models = cls(recipe, runtime, with_encoder=False)
        if fitted and fitted.recipe.model != models.recipe.model:
            log.warning(
                "These heads were calibrated for %s. With %s they may not transfer.",
                fitted.recipe.model,
                models.recipe.model,
            )
        return models

    def _add_encoder(self, recipe: Recipe, reasoner: Checkpoint) -> None:
        encoder = Checkpoint.open(recipe.encoder_name, self.runtime.trust_remote_code)
        layers = recipe.encoder_layers
        if encoder.can_end_early and not (layers or recipe.separate_encoder):
            layers = min(OWN_ENCODER_LAYERS, encoder.config.num_hidden_layers)
        self._follow({"encoder": encoder.pinned, "encoder_layers": layers})
        device = hardware.choose_device(self.runtime.device)
        self.encoder = Encoder(encoder, device, layers, recipe.encoder_int8)
        if recipe.encoder_alignment == "tokens":
            if not reasoner.tokenizer.get_vocab().items() <= encoder.tokenizer.get_vocab().items():
                raise InputError(
                    f"The encoder {encoder.name} does not share the vocabulary of {reasoner.name}. "
                    'Choose another, or set encoder_alignment = "characters".'
                )
            if encoder.cached_context < self.reasoner.context:
                self.reasoner.limit_context(encoder.cached_context, encoder.name)

    def _follow(self, changes: Mapping[str, Any]) -> None:
        self.recipe = self.recipe.model_copy(update=changes)
        self.reasoner = self.reasoner.following(self.recipe)

    @property
    def reader(self) -> Reader:
        if self._reader is None:
            raise InputError("This strategy reads the encoder, which comes only with --heads.")
        return self._reader

    def check_heads(self, saved: SavedHeads, recipe: Recipe) -> None:
        assert self.encoder
        trained, encoder = saved.card, self.encoder.checkpoint
        if trained.width != self.encoder.width or trained.encoder_hash != encoder.fingerprint:
            raise InputError(
                f"These heads were trained on the encoder {trained.recipe.encoder}, and cannot "
                f"read {encoder.pinned}, whose files differ. Leave --encoder out, or retrain."
            )
        layers = trained.recipe.encoder_layers or encoder.config.num_hidden_layers
        if layers != self.encoder.layers:
            raise InputError(
                f"These heads were trained on {layers} layers of their encoder, and cannot read "
                f"{self.encoder.layers}. Leave encoder_layers out, or retrain."
            )
        for name in ("gate", "gate_features", "policy", "more_instructions"):
            if getattr(recipe, name) != getattr(trained.recipe, name):
                raise InputError(
                    f"These heads were trained with {name} = {getattr(trained.recipe, name)!r}. "
                    "Changing that needs new heads."
                )
        if trained.recipe.model != self.recipe.model:
            log.warning(
                "These heads were trained for %s. With %s they may not transfer.%s",
                trained.recipe.model,
                self.recipe.model,
                " Its vocabulary differs too."
                * (trained.vocabulary_hash != self.reasoner.checkpoint.vocabulary_hash),
            )

    def connect(self, engine: Engine | None = None, use_store: bool = True) -> Self:
        """`engine` takes the place of the one that the settings name."""
        with ExitStack() as resources:
            store = resources.enter_context(closing(Store())) if use_store else None
            resources.callback(self.verifier.close)
            if self.encoder:
                resources.callback(self.encoder.close)
                by_characters = self.recipe.encoder_alignment == "characters"
                respell = self.reasoner.chat if by_characters else None
                self._reader = Reader(self.encoder, store, self.meter, respell)
            self.engine = engine = engine or self._open_engine()
            resources.callback(engine.close)
            if (context := engine.info.context) and context < self.reasoner.context:
                self.reasoner.limit_context(context, f"the {engine.info.name} engine")
            samples = None
            if store:
                archive = Archive(self.runtime.archive, store) if self.runtime.archive else None
                samples = Samples(engine.info, store, archive)
            self.source = Source(engine, samples, self.meter)
            self._resources = resources.pop_all()
        return self

    @property
    def longest_sequence(self) -> int:
        """With prompts yet to come, it allows for one as long as the budget."""
        budget = self.recipe.max_tokens or self.reasoner.context
        needed = (self.longest_prompt or budget) + budget + INSERTED_TOKENS
        return min(needed, self.reasoner.context)

    def _open_engine(self) -> Engine:
        longest, beside = self.longest_sequence, 0
        if self.encoder and hardware.choose_device(self.runtime.device).type == "cuda":
            beside = self.encoder.memory_bytes(longest) + CUDA_CONTEXT_BYTES
        is_known = self.longest_prompt and self.recipe.max_tokens
        demand = hardware.Demand(longest if is_known else None, beside)
        return open_engine(self.reasoner.checkpoint, self.runtime, demand)

    def warm_up(self) -> None:
        """Load all weights now, not at the first request."""
        brief = self.following(self.recipe.but({"max_tokens": 1}))
        rollouts = brief.rollouts(brief.reasoner.prompt_ids("Hello"), [0])
        if self.encoder:
            brief.reader.read(rollouts)

    def following(self, recipe: Recipe, sampling_seed: int | None = None) -> Self:
        """The same connected models, under other settings of sampling or correction."""
        other = copy.copy(self)
        other.recipe, other.reasoner = recipe, self.reasoner.following(recipe, sampling_seed)
        return other

    def rollouts(self, prompt_ids: TokenIds, samples: Sequence[int]) -> list[Rollout]:
        [wholes] = self.source.wholes([self.reasoner.rollout_request(prompt_ids, samples)])
        return [self.reasoner.rollout(prompt_ids, whole) for whole in wholes]

    def endings(
        self, tries: Sequence[tuple[Rollout, Action, Sequence[int]]]
    ) -> list[list[Rollout]]:
        """For each (rollout, action, samples), the new endings."""
        batches = self.source.wholes([self.reasoner.ending_request(*each) for each in tries])
        return [
            [self.reasoner.ending(rollout, action, whole) for whole in wholes]
            for (rollout, action, _), wholes in zip(tries, batches, strict=True)
        ]

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()
