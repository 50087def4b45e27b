"""The reasoner, its engine and the encoder, checked against each other and wired to the store."""

import copy
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

from upturn.config import OWN_ENCODER_LAYERS, Recipe, Runtime
from upturn.engines import hardware
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.encoder import Encoder
from upturn.engines.protocol import Chunk, Engine, Request, TokenIds, generate
from upturn.engines.select import check_engine, open_engine
from upturn.errors import InputError
from upturn.meter import Meter
from upturn.method.actions import Action
from upturn.reader import Reader
from upturn.reasoner import Reasoner, Rollout
from upturn.runs.archive import Archive
from upturn.runs.heads import SavedHeads
from upturn.runs.store import Store
from upturn.runs.stored_engine import StoredEngine

log = logging.getLogger(__name__)


class Models:
    """Making one checks all that needs no weights. `connect` makes it ready to generate."""

    def __init__(self, recipe: Recipe, runtime: Runtime) -> None:
        self.meter = Meter()
        check_engine(runtime)
        self.runtime = runtime
        reasoner, encoder = (
            Checkpoint.open(name, runtime.trust_remote_code)
            for name in (recipe.model, recipe.encoder_name)
        )
        layers = recipe.encoder_layers
        if not (layers or recipe.separate_encoder):
            layers = min(OWN_ENCODER_LAYERS, encoder.config.num_hidden_layers)
        self.recipe = recipe.model_copy(
            update={"model": reasoner.pinned, "encoder": encoder.pinned, "encoder_layers": layers}
        )
        self.reasoner = Reasoner(reasoner, self.recipe, runtime.sampling_seed)
        self.encoder = Encoder(
            encoder, hardware.choose_device(runtime.device), layers, recipe.encoder_int8
        )
        self._resources = ExitStack()
        if recipe.encoder_alignment == "tokens":
            if not reasoner.tokenizer.get_vocab().items() <= encoder.tokenizer.get_vocab().items():
                raise InputError(
                    f"The encoder {encoder.name} does not share the vocabulary of {reasoner.name}. "
                    'Choose another, or set encoder_alignment = "characters".'
                )
            if encoder.cached_context < self.reasoner.context:
                self.reasoner.limit_context(encoder.cached_context, encoder.name)

    def check_heads(self, saved: SavedHeads, recipe: Recipe) -> None:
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
                "These heads were trained for %s. With %s they may not transfer.",
                trained.recipe.model,
                self.recipe.model,
            )

    def connect(self, engine: Engine | None = None, use_store: bool = True) -> Self:
        """`engine` takes the place of the one that the settings name."""
        with ExitStack() as resources:
            store = resources.enter_context(closing(Store())) if use_store else None
            resources.callback(self.encoder.close)
            self.engine = engine = engine or open_engine(self.reasoner.checkpoint, self.runtime)
            resources.callback(engine.close)
            if engine.info.context and engine.info.context < self.reasoner.context:
                self.reasoner.limit_context(engine.info.context, f"the {engine.info.name} engine")
            if store:
                archive = Archive(self.runtime.archive, store) if self.runtime.archive else None
                self.engine = StoredEngine(engine, store, self.meter, archive)
            respell = self.reasoner.chat if self.recipe.encoder_alignment == "characters" else None
            self.reader = Reader(self.encoder, store, self.meter, respell)
            self._resources = resources.pop_all()
        return self

    def warm_up(self) -> None:
        """Load all weights now, not at the first request."""
        brief = self.following(self.recipe.but({"max_tokens": 1}))
        brief.reader.read(brief.rollouts(brief.reasoner.prompt_ids("Hello"), [0]))

    def following(self, recipe: Recipe, sampling_seed: int | None = None) -> Self:
        """The same connected models, under other settings of sampling or correction."""
        other = copy.copy(self)
        other.recipe, other.reasoner = recipe, self.reasoner.following(recipe, sampling_seed)
        return other

    def through(self, engine: Engine) -> Self:
        """The same connected models, generating through a wrapper of their engine."""
        other = copy.copy(self)
        other.engine = engine
        return other

    def stored(self, request: Request) -> list[Chunk]:
        return self.engine.stored(request) if isinstance(self.engine, StoredEngine) else []

    def rollouts(self, prompt_ids: TokenIds, samples: Sequence[int]) -> list[Rollout]:
        [wholes] = generate(self.engine, [self.reasoner.rollout_request(prompt_ids, samples)])
        return [self.reasoner.rollout(prompt_ids, whole) for whole in wholes]

    def endings(
        self, tries: Sequence[tuple[Rollout, Action, Sequence[int]]]
    ) -> list[list[Rollout]]:
        """For each (rollout, action, samples), the new endings."""
        batches = generate(self.engine, [self.reasoner.ending_request(*each) for each in tries])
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
