"""What `ask`, `demo` and `serve` have in common."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from upturn.core.config import (
    THINKING_REASONER,
    Runtime,
    is_url,
)
from upturn.core.episode import Strategy
from upturn.core.errors import InputError
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.core.response import Response
from upturn.corrector.corrector import Corrector
from upturn.corrector.opening import default_heads
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.select import require_engine
from upturn.strategies.choose import Choice

log = logging.getLogger(__name__)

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


def open_corrector(
    heads: str | None = None, strategy: str | None = None, **settings: Any
) -> Corrector:
    engine, model = settings.get("engine", ""), settings.pop("model", None)
    require_engine(engine)
    if is_url(engine) and not (heads or model):
        url = Runtime.checked({"engine": engine}).engine
        model = asyncio.run(_served_model(url, settings.get("served_model")))
    if strategy and not heads:
        heads = default_heads(
            [Choice.of(strategy)], model, settings.get("trust_remote_code", False)
        )
    if heads:
        settings |= {"model": model} if model else {}
        return Corrector.from_pretrained(heads, strategy=strategy, **settings)
    return Corrector.for_model(model or THINKING_REASONER, strategy or "auto", **settings)


async def _served_model(url: str, wanted: str | None) -> str | None:
    from upturn.engines.servers.discovery import origins
    from upturn.engines.servers.link import Link

    link = Link(url, 30)
    names = [name async for name in origins(link, wanted)]
    await link.close()
    for name in names:
        with suppress(InputError):
            log.info("The server's model is %s.", found := Checkpoint.open(name).name)
            return found
    return None


def answer(corrector: Corrector, questions: Sequence[str]) -> Iterator[Response]:
    for question in questions:
        corrector.backend.reasoner.prompt_ids(question)
    most = corrector.most_traces * len(questions)
    with stage("Answering", most, corrector.backend.meter, at_most=True):
        yield from parallel_map(corrector.ask, questions)


def account(response: Response, strategy: Strategy) -> list[str]:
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
    return [*lines, verdict(response, strategy), cost + read, *notes]


def verdict(response: Response, strategy: Strategy) -> str:
    if response.strategy != "single" and (explain := getattr(strategy, "explain", None)):
        return explain(response)
    why = _STOPS.get(str(response.reason), response.reason)
    sure = "" if response.confidence is None else f" Confidence {response.confidence:.2f}."
    return f"{response.strategy} stopped{f': {why}' if why else ''}.{sure}"
