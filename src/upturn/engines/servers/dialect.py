"""What differs from one kind of server to the next."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from upturn.core.errors import EngineError
from upturn.core.files import Json
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request

Call = Callable[[str, Json | None], Awaitable[Json]]  # (path, body or None for a GET)


@dataclass(frozen=True)
class Served:
    identity: Json  # what tells this model, at this precision, from any other
    context: int | None
    precision: str = "as served"
    slots: int | None = None  # samples that it writes at once, if more would wait in silence
    shared_context: int | None = None  # tokens that those must fit in together
    as_text: bool = False  # it has no token IDs
    folder: str | None = None  # of its weights, which may be on this machine too
    is_hashed: bool = False  # whether its identity changes with its weights


@dataclass(frozen=True)
class Delta:
    token_ids: list[int]
    logprobs: list[float] | None = None
    stopped: bool = False  # on a token that the server, if not we, takes for an ending
    at_limit: bool = False  # it has written as many tokens as were asked for, by its own count


class Dialect(Protocol):
    """Every sampling field is always sent: servers fill gaps with defaults of their own."""

    name: str
    path: str
    shares_running_keys: bool  # with a probe of the same sample
    omits_logprobs: bool  # after a temperature, or for a character of several tokens

    def __init__(self, listing: Json, checkpoint: Checkpoint) -> None:
        """`listing` is the model's entry at /v1/models."""

    async def describe(self, call: Call) -> Served: ...

    def tokenize_body(self, text: str) -> Json | None:
        """None if it has no such route."""

    def body(self, request: Request, seed: int) -> Json:
        """Asks for one sample, which every server allows, and whose seed is then ours."""

    def delta(self, event: Json, request: Request, num_received: int) -> Delta: ...


def no_token_ids(server: str, field: str) -> EngineError:
    return EngineError(
        f"The {server} server returned text but no token IDs ({field}). Encoding the text again "
        "could change them, so upturn will not. Upgrade the server, or bypass any proxy before it."
    )
