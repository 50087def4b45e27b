"""What `ask`, `demo` and `serve` have in common."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from upturn.cli import options
from upturn.common.parallel import parallel_map
from upturn.common.progress import stage
from upturn.config import (
    THINKING_REASONER,
    Config,
    Recipe,
    Runtime,
    Tactics,
    own_settings,
    read_settings,
)
from upturn.errors import InputError
from upturn.response import Response

if TYPE_CHECKING:
    from upturn.corrector import Corrector

log = logging.getLogger(__name__)

_REASONS = {
    "gate_passed": "the gate trusts it",
    "policy_kept": "no action promises more",
    "correction_rejected": "the gate trusts the correction even less",
    "no_action": "no action fits the allowance",
    "no_paragraph_break": "it has no paragraph break to cut at",
    "no_room_for_turn": "no cut leaves room for a turn and a new ending",
    "unknown_token": "every cut comes after a token outside the vocabulary",
}
_STOPS = {
    "finished": "the model finished",
    "sure": "the model was sure of its answer",
    "budget": "the budget ran out",
    "loop": "the thinking was going in circles",
    "confident": "a probe was confident",
    "stable": "several probes agreed",
    "voted": "all samples have voted",
    "agreed": "enough samples agree",
    "no_answer": "no sample gave an answer",
    "no_short_answer": "the model finished, and no short answer was seen",
}


def settings_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `--config`, and then of the other flags. A file for `eval` serves here too."""
    given = options.given(flags)
    if "config" not in given:
        return given
    config = Config.checked(read_settings(given.pop("config")))
    read = {"heads", *Recipe.model_fields, *Tactics.model_fields, *Runtime.model_fields}
    if unread := sorted(config.model_fields_set - read - {"preset", "strategies"}):
        log.warning("Only for training and evaluation, and so ignored: %s.", ", ".join(unread))
    settings = config.model_dump(include=config.model_fields_set & read)
    if "sampling_seed" in settings:
        settings["seed"] = settings.pop("sampling_seed")
    if config.strategies and "strategy" not in given:
        if len(config.strategies) > 1:
            raise InputError("The settings name several strategies. Pick one with --strategy.")
        settings["strategy"], own = own_settings(config.strategies[0])
        settings |= own
    return settings | given


def open_corrector(
    heads: str | None = None, strategy: str | None = None, **settings: Any
) -> "Corrector":
    from upturn.corrector import Corrector
    from upturn.engines.select import is_url
    from upturn.engines.servers.discovery import served_model
    from upturn.strategies.choose import heads_and_strategies

    engine = settings.get("engine", "")
    if is_url(engine) and not (heads or settings.get("model")):
        found = served_model(
            Runtime.checked({"engine": engine}).engine, settings.get("served_model")
        )
        settings |= {"model": found} if found else {}
    heads, [strategy] = heads_and_strategies(
        heads,
        (strategy,) if strategy else (),
        settings.get("model"),
        settings.get("trust_remote_code", False),
    )
    if heads:
        return Corrector.from_pretrained(heads, strategy=strategy, **settings)
    return Corrector.for_model(settings.pop("model", THINKING_REASONER), strategy, **settings)


def answer(corrector: "Corrector", questions: Sequence[str]) -> Iterator[Response]:
    for question in questions:
        corrector.models.reasoner.prompt_ids(question)
    most = corrector.most_traces * len(questions)
    with stage("Answering", most, corrector.models.meter, at_most=True):
        yield from parallel_map(corrector.ask, questions)


def account(response: Response) -> list[str]:
    """What happened, in a few lines."""
    lines = [
        f"{'*' if each.chosen else ' '} {each.action}{', thinking' * each.thinking}: "
        f"{each.answer or 'no answer'} ({each.tokens:,} tokens, {each.ending.replace('_', ' ')})"
        + ("" if each.check is None else f", checked: yes at {each.check:.3f}")
        for each in response.candidates
    ]
    usage, checks = response.usage, sum(each.check is not None for each in response.candidates)
    asides = {"probe": len(response.probes), "check": checks}
    named = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for kind, n in asides.items() if n)
    parts = {
        f"in {named or 'unreadable checks'}": usage.probe_tokens,
        "past a stop": usage.overshoot_tokens,
        "not shown": usage.dropped_tokens,
    }
    among = ", ".join(f"{count:,} {name}" for name, count in parts.items() if count)
    cost = f"Generated {usage.generated_tokens:,} tokens{f' ({among})' * bool(among)}."
    read = f" The encoder read {usage.encoder_tokens:,}." * bool(usage.encoder_tokens)
    blind = response.probes and "logprobs" in response.lacks
    note = ["The engine gives no log-probabilities, so probes were judged by their agreement."]
    respelled = ["The engine has no token IDs, so prefixes were tokenized again."]
    notes = note * bool(blind) + respelled * ("token_ids" in response.lacks)
    return [*lines, verdict(response), cost + read, *notes]


def verdict(response: Response) -> str:
    if response.strategy != "correct":
        why = _STOPS.get(str(response.reason), response.reason)
        sure = "" if response.confidence is None else f" Confidence {response.confidence:.2f}."
        return f"{response.strategy} stopped{f': {why}' if why else ''}.{sure}"
    outcome = (
        f"corrected ({response.action} at token {response.cut})"
        if response.corrected
        else f"kept, as {_REASONS[str(response.reason)]}"
    )
    return f"Gate score {response.gate_score:.2f}: {outcome}."
