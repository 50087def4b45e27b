"""From the settings of `serve` to its service."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upturn.answers.verify import Verifier
from upturn.core.config import Recipe, Runtime, Tactics
from upturn.core.files import Json
from upturn.corrector.calibration import ASKING, SavedCalibration, calibration_for
from upturn.engines.select import check_engine
from upturn.engines.servers.link import Link
from upturn.server.holdout.ledgers import Ledgers
from upturn.server.policy import REQUEST_TOKENS, Policy
from upturn.server.question_log import QuestionLog
from upturn.server.relay.relay import Relay
from upturn.server.relay.upstream import Upstream
from upturn.server.service import Service
from upturn.strategies.choose import Choice, strategy_settings
from upturn.strategies.thresholds import TOLERANCE

if TYPE_CHECKING:
    from upturn.corrector.corrector import Corrector

# A model in this process is bound by its batch, and a relay only by its threads.
OWN_IN_FLIGHT, RELAYED_IN_FLIGHT = 128, 1024


@dataclass(frozen=True)
class Serving:
    """The settings that only a server has."""

    max_in_flight: int | None = None
    holdout: float | None = None
    max_request_tokens: int = REQUEST_TOKENS
    log_questions: Path | None = None
    counts: Path | None = None  # the folder of the ledgers

    def relaying(
        self, strategy: str = "auto", heads: str | None = None, **settings: Any
    ) -> Service:
        """In front of an upstream, with no tokenizer and no weights. `heads` is a calibration."""
        runtime = Runtime.checked(_taken(settings, Runtime.model_fields))
        check_engine(runtime)
        tactics, choice = (
            Tactics.checked(_taken(settings, Tactics.model_fields)),
            Choice.of(strategy),
        )
        values = strategy_settings([choice], tactics, settings.pop("token_price", None))
        settings.pop("seed", None)  # each request has its own
        saved = SavedCalibration.load(heads) if heads else None
        asking = saved.recipe.model_dump(include=set(ASKING)) if saved else {}
        recipe = Recipe.checked({"max_tokens": None, **asking, **settings})
        model = recipe.model.partition("@")[0] if "model" in recipe.model_fields_set else None
        policy = self._policy(choice.make(values), choice.name, values, tactics.short_answer)

        def start_of(origin: str) -> Any:
            default = upstream.default or {}
            is_ours = model and origin in (default.get("id"), upstream.origin_of(default))
            return calibration_for(model, saved) if model and is_ours else calibration_for(origin)

        ledgers = Ledgers(self.counts, values.get("tolerance", TOLERANCE), start_of)
        upstream = _upstream(runtime, model, runtime.served_model)
        relay = Relay(upstream, recipe, policy, ledgers, Verifier())
        concurrency = runtime.concurrency if "concurrency" in runtime.model_fields_set else None
        most = self.max_in_flight or RELAYED_IN_FLIGHT
        return Service(policy, ledgers, None, relay, most, concurrency, self._questions())

    def answering(self, corrector: "Corrector", max_tokens: int | None = None) -> Service:
        """Over token IDs. `max_tokens` is the user's own, which also bounds chat."""
        from upturn.engines.servers.client import ServerEngine
        from upturn.server.tokens.answerer import TokenAnswerer

        backend, values = corrector.backend, corrector.settings
        model, relay = backend.reasoner.checkpoint.name, None
        policy = self._policy(corrector.strategy, corrector.name, values, corrector.short_answer)
        ledgers = Ledgers(
            self.counts,
            values.get("tolerance", TOLERANCE),
            lambda origin: (
                (origin == backend.recipe.model and values.get("calibration"))
                or calibration_for(origin)
            ),
        )
        chat_tokens = max_tokens if corrector.has_heads else backend.recipe.max_tokens
        own = TokenAnswerer(corrector, policy, ledgers.of(model, backend.recipe.model), chat_tokens)
        if isinstance(backend.engine, ServerEngine):
            guards = self._policy(Choice.of("auto").make(values), "auto", {}, None)
            upstream = _upstream(backend.runtime, model, backend.engine.model)
            apart = Ledgers(None, TOLERANCE, calibration_for)
            relay = Relay(upstream, Recipe(max_tokens=max_tokens), guards, apart, backend.verifier)
        most = self.max_in_flight or OWN_IN_FLIGHT
        return Service(policy, ledgers, own, relay, most, None, self._questions())

    def _policy(self, strategy: Any, name: str, values: Json, short_answer: bool | None) -> Policy:
        return Policy(strategy, name, values, short_answer, self.holdout, self.max_request_tokens)

    def _questions(self) -> QuestionLog | None:
        return QuestionLog(self.log_questions) if self.log_questions else None


def _taken(settings: Json, names: Any) -> Json:
    return {name: settings.pop(name) for name in names if name in settings}


def _upstream(runtime: Runtime, model: str | None, picked: str | None) -> Upstream:
    return Upstream(Link(runtime.engine, runtime.timeout), picked, [model] if model else [])
