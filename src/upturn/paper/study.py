"""A run with heads, which it trains or loads, and with their variants."""

import logging
from collections.abc import Iterator
from functools import partial

from upturn.answers.custom import CustomVerifier
from upturn.answers.verify import Grader
from upturn.core.config import Config, Correction, Recipe
from upturn.core.errors import InputError, RunFailed
from upturn.core.files import Json
from upturn.corrector.calibration import calibration_for
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.backend import Backend
from upturn.lab.runs.description import describe_checkpoint, provenance_of, settings_of
from upturn.lab.runs.dry_run import Need, Stock
from upturn.lab.runs.folder import RunFolder
from upturn.lab.runs.plan import Choices, Command
from upturn.paper.controlled import Controlled
from upturn.paper.correct import Correct
from upturn.paper.heads import Heads
from upturn.paper.reader import Reader
from upturn.paper.saved import Card, SavedHeads, folder_name
from upturn.paper.training.examples import Sampler
from upturn.paper.training.policy import check_signal
from upturn.paper.training.trainer import train_heads
from upturn.strategies.choose import Choice

log = logging.getLogger(__name__)


class Study(Controlled):
    def __init__(
        self,
        command: Command,
        config: Config,
        fitted: SavedHeads | None,
        choices: Choices,
        verifier: CustomVerifier | None,
    ) -> None:
        choices = choices or {"upturn": Choice.of("correct")}
        self._main = next((n for n, choice in choices.items() if choice.source is Correct), None)
        if any(name.startswith("correct@") for name in choices):
            raise InputError("For correct under other settings, use a variant.")
        if not fitted and any("heads" in changes for changes in config.variants.values()):
            raise InputError(f"{command} trains every variant. Only eval takes a variant's heads.")
        self.saved = _with_variants(fitted, self._main or "upturn", config) if fitted else {}
        super().__init__(command, config, fitted, choices, verifier)

    @property
    def heads_hashes(self) -> dict[str, str]:
        return {name: saved.fingerprint for name, saved in self.saved.items()}

    def describe_encoder(self) -> Json:
        encoder = self.reader.encoder
        sizes = {"precision": encoder.precision, "layers": encoder.layers}
        return {**describe_checkpoint(encoder.checkpoint), **sizes}

    def correctors(
        self, seed: int, folder: RunFolder, verify: Grader
    ) -> tuple[dict[str, Corrector], Json]:
        ours = {
            name: Corrector(self.backend.following(recipe), Correct(self._loaded[name]), "correct")
            for name, recipe in self.recipes.items()
            if self.saved
        }
        said: Json = {}
        if not self.saved:
            try:
                ours, said["training"] = self._train(seed, folder, verify)
                # Heads that fail here are not saved, but their gate is real, so they are evaluated.
                self._save_those_with_a_signal(ours, said["training"], seed, folder)
            except RunFailed as failure:
                said |= {"status": failure.status, "message": failure.message}
        said["single_class_gates"] = [n for n in ours if _heads_of(ours[n]).gate_single_class]
        return ours | super().correctors(seed, folder, verify)[0], said

    def needs(self, stock: Stock, verify: Grader) -> Iterator[Need]:
        encoder = self.reader.encoder
        log.info(
            "The encoder is %s: %d of its %d layers, in %s. It needs about %.2f GB beside the "
            "engine.",
            encoder.checkpoint.name,
            encoder.layers,
            encoder.checkpoint.config.num_hidden_layers,
            encoder.precision,
            encoder.memory_bytes(self.backend.longest_sequence) / 1e9,
        )
        if self.train:
            yield from self._training_needs(stock, verify)
        yield from super().needs(stock, verify)

    def _training_needs(self, stock: Stock, verify: Grader) -> Iterator[Need]:
        config = self.config
        rollouts, rescues = sum(1 for _ in stock.drafts(self.calibration, config.group)), 0
        for question, trace in stock.drafts(self.train, config.group):
            rollouts += 1
            if not verify(trace.answer, question.gold):
                rescues += self._stored_endings(trace, range(config.suffixes))
        yield stock.need(
            "Rollouts", len(self.train + self.calibration) * config.group, True, rollouts
        )
        batch_size = min(config.batch_size, len(self.train) * config.group)
        cuts = sum(
            len(config.seeds) * config.steps * batch_size * config.cuts
            if recipe.policy == "cuts"
            else config.rescue_rollouts * (config.cuts + 1)
            for recipe in self.recipes.values()
        )
        yield stock.need("Rescues", cuts * config.suffixes, False, rescues)
        if rounds := sum(r.rounds for r in self.recipes.values() if r.fit_threshold):
            firsts = len(self.calibration) * max(1, config.group // 2)
            yield stock.need("Threshold", len(config.seeds) * firsts * rounds, False, 0)

    def _primary(self, choices: Choices) -> str:
        return self._main or super()._primary(choices)

    def _untrained(self, choices: Choices) -> Choices:
        return {name: choice for name, choice in choices.items() if name != self._main}

    def _seen(self) -> set[str]:
        return {question for saved in self.saved.values() for question in saved.seen_questions}

    def _open(self, changes: Json) -> tuple[Backend, Json]:
        recipe = (self.fitted.recipe if self.fitted else Recipe()).but(changes)
        backend = Backend(recipe, self.config)
        self.reader = Reader(backend, recipe)
        if self._main:
            self.recipes[self._main] = backend.recipe
            for name, own in self.config.variants.items():
                settings = {key: value for key, value in own.items() if key != "heads"}
                if self.saved:  # as those heads were trained, but for what is set now
                    trained = self.config.recipe(self.saved[name].recipe.but(settings))
                    settings = trained.model_dump(include=set(Correction.model_fields)) | settings
                self.recipes[name] = backend.recipe.but(settings)
        self._loaded = {
            name: saved.reading(self.reader, backend.following(self.recipes.get(name, {})))
            for name, saved in self.saved.items()
        }
        heads = next(iter(self._loaded.values()), None)
        return backend, {"calibration": calibration_for(backend.recipe.model), "heads": heads}

    def _train(
        self, seed: int, folder: RunFolder, verify: Grader
    ) -> tuple[dict[str, Corrector], Json]:
        correctors, histories = {}, {}
        with folder.recording("rescues") as write_rescue:
            for name, recipe in self.recipes.items():
                if self.config.variants:
                    log.info("Training %s.", name)
                sampler = Sampler(self.backend.following(recipe), self.reader, verify)
                with folder.recording("rollouts") as write_rollout:  # the same for every recipe
                    correctors[name], histories[name] = train_heads(
                        self, sampler, seed, write_rollout, partial(write_rescue, strategy=name)
                    )
        return correctors, histories

    def _save_those_with_a_signal(
        self, correctors: dict[str, Corrector], histories: Json, seed: int, folder: RunFolder
    ) -> None:
        failures, encoder = [], self.reader.encoder
        for name, corrector in correctors.items():
            try:
                check_signal(histories[name])
            except RunFailed as failure:
                failures.append(failure)
                continue
            heads = _heads_of(corrector)
            card = Card(
                recipe=corrector.backend.recipe,
                width=encoder.width,
                encoder_hash=encoder.checkpoint.fingerprint,
                vocabulary_hash=self.backend.reasoner.checkpoint.vocabulary_hash,
                gate_temperature=heads.gate_temperature,
                gate_single_class=heads.gate_single_class,
                training={
                    "seed": seed,
                    "config": settings_of(self),
                    "provenance": provenance_of(self),
                },
                seen_questions=[question.id for question in self.train + self.calibration],
            )
            SavedHeads(heads, card).save(folder.path / folder_name(name))
        if failures:
            raise failures[0]


def _heads_of(corrector: Corrector) -> Heads:
    assert isinstance(corrector.strategy, Correct) and corrector.strategy.heads
    return corrector.strategy.heads.weights


def _with_variants(main: SavedHeads, main_name: str, config: Config) -> dict[str, SavedHeads]:
    """A variant uses the heads that it names, or those trained for it, or else the main ones."""
    assert main.folder
    heads = {main_name: main}
    for name, changes in config.variants.items():
        own = main.folder.with_name(folder_name(name))
        other = changes.get("heads") or (own if own.is_dir() else None)
        heads[name] = SavedHeads.load(other) if other else main
    return heads
