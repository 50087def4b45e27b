"""A model, wired to its engine, the store and the grader."""

import copy
import secrets
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, Protocol, Self

from upturn.answers.verify import Verifier
from upturn.core.config import THINKING_REASONER, Recipe, Runtime
from upturn.core.meter import Meter
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Engine, TokenIds
from upturn.engines.select import Demand, check_engine, open_engine
from upturn.engines.store.archive import Archive
from upturn.engines.store.database import Store
from upturn.engines.store.samples import Samples
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.stream import Source
from upturn.engines.tokens.trace import TokenTrace, draft_of

INSERTED_TOKENS = 1024  # room for turns and probes, which no budget counts


class Companion(Protocol):
    """A second model that a strategy runs beside the engine, and that is closed with it."""

    def gpu_bytes(self, tokens: int) -> int:
        """What the engine must leave free, where sequences have up to so many tokens."""

    def warm_up(self, trace: TokenTrace) -> None: ...

    def close(self) -> None: ...


class Backend:
    """Making one checks all that needs no weights. `connect` makes it ready to generate."""

    def __init__(self, recipe: Recipe, runtime: Runtime, files: Checkpoint | None = None) -> None:
        check_engine(runtime)
        files = files or Checkpoint.open(recipe.model, runtime.trust_remote_code)
        pinned = recipe.model_copy(update={"model": files.pinned})
        self.reasoner = Reasoner(files, pinned, runtime.sampling_seed)
        self.runtime, self.meter, self.verifier = runtime, Meter(), Verifier()
        self.companions: list[Companion] = []
        self.store: Store | None = None
        self.longest_prompt: int | None = None  # where all questions are known beforehand
        self.fitted_precision: str | None = None  # of the samples that its heads were fitted on
        self.epoch = secrets.token_hex(8)  # work that is resumed sets the one that it began with
        self._resources = ExitStack()

    @classmethod
    def for_model(cls, settings: Mapping[str, Any], runtime: Runtime) -> Self:
        """Unless `settings` say otherwise: no budget but the context, and its makers' sampling."""
        check_engine(runtime)
        asked = Recipe().but({"model": THINKING_REASONER, "max_tokens": None, **settings})
        files = Checkpoint.open(asked.model, runtime.trust_remote_code)
        published = files.published_sampling
        neutral = {"temperature": 1, "top_k": 0, "top_p": 1} if published else {}
        return cls(asked.but({**neutral, **published, **settings}), runtime, files)

    @property
    def recipe(self) -> Recipe:
        return self.reasoner.recipe

    def connect(self, engine: Engine | None = None, use_store: bool = True) -> Self:
        """`engine` takes the place of the one that the settings name."""
        with ExitStack() as resources:
            if use_store:
                self.store = resources.enter_context(closing(Store()))
            archive = None
            if self.store and self.runtime.archive:
                archive = resources.enter_context(
                    closing(Archive(self.runtime.archive, self.store))
                )
            resources.callback(self.verifier.close)
            for companion in self.companions:
                resources.callback(companion.close)
            self.engine = engine = engine or self._open_engine()
            resources.callback(engine.close)
            if (context := engine.info.context) and context < self.reasoner.context:
                self.reasoner.limit_context(context, f"the {engine.info.name} engine")
            samples = Samples(engine.info, self.store, archive, self.epoch) if self.store else None
            self.source = Source(engine, samples, self.meter)
            self._resources = resources.pop_all()
        return self

    @property
    def longest_sequence(self) -> int:
        """With prompts yet to come, it allows for one as long as the budget."""
        budget = self.recipe.max_tokens or self.reasoner.context
        needed = (self.longest_prompt or budget) + budget + INSERTED_TOKENS
        return min(needed, self.reasoner.context)

    def warm_up(self) -> None:
        """Load all weights now, not at the first request."""
        brief = self.following({"max_tokens": 1})
        [trace] = brief.drafts(brief.reasoner.prompt_ids("Hello"), [0])
        for companion in self.companions:
            companion.warm_up(trace)

    def following(self, changes: Mapping[str, Any] | Recipe, seed: int | None = None) -> Self:
        """The same connected engine, under other settings."""
        other = copy.copy(self)
        recipe = changes if isinstance(changes, Recipe) else self.recipe.but(changes)
        other.reasoner = self.reasoner.following(recipe, seed)
        return other

    def drafts(self, prompt_ids: TokenIds, samples: Sequence[int]) -> list[TokenTrace]:
        [wholes] = self.source.wholes([self.reasoner.request(prompt_ids, samples)])
        return [draft_of(self.reasoner, prompt_ids, whole) for whole in wholes]

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def _open_engine(self) -> Engine:
        longest = self.longest_sequence
        reserved = sum(companion.gpu_bytes(longest) for companion in self.companions)
        is_known = self.longest_prompt and self.recipe.max_tokens
        demand = Demand(longest if is_known else None, reserved, self.fitted_precision)
        return open_engine(self.reasoner.checkpoint, self.runtime, demand)
