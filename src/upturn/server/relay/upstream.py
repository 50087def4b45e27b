"""The upstream's models, each examined when it is first asked for."""

import asyncio
import logging
import time
from collections.abc import Collection

from upturn.core.errors import InputError, UpstreamError
from upturn.core.files import Json
from upturn.engines.servers.discovery import is_named, kind_of, listings_of
from upturn.engines.servers.link import Link
from upturn.server.errors import ApiError
from upturn.server.relay.llamacpp import LlamaCpp
from upturn.server.relay.model import ServedModel
from upturn.server.relay.ollama import Ollama
from upturn.server.relay.sglang import Sglang
from upturn.server.relay.vllm import Vllm

log = logging.getLogger(__name__)

ALIAS = "upturn"
# An upstream may be restarted with another model or template under the same name.
TRUSTED_SECONDS = 60
_KINDS = {"llamacpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang, "ollama": Ollama}
_WAYS = {
    "continuation": "Ends thinking at a budget or a loop, and the model goes on from it.",
    "own_budget": "Leaves budgets to the upstream's own setting, and cannot end a loop.",
    "turn": "Ends thinking at a budget or a loop, by a new turn with thinking off.",
}


class Upstream:
    def __init__(self, link: Link, picked: str | None, aliases: Collection[str]) -> None:
        """An alias, such as the model's name on the Hub, stands for the `picked` or only model."""
        self.link, self._picked, self._aliases = link, picked, {ALIAS, "", *aliases}
        self.listings: list[Json] = []
        self.models: dict[str, ServedModel] = {}
        self._examining: dict[str, asyncio.Task[ServedModel]] = {}
        self._listed = 0.0

    async def start(self) -> None:
        """Examines the models that are loaded. To examine the others would load them."""
        try:
            await self.list_again()
            if self._picked and not self._named(self._picked):
                raise InputError(f"{self.link.url} serves {self._names}, and not {self._picked}.")
            log.info("The upstream is %s, with %s.", self._kind.kind, self._names)
            for listing in await self._loaded():
                await self._examined(listing)
        except UpstreamError as error:
            raise InputError(str(error)) from error

    async def list_again(self) -> None:
        self.listings = await listings_of(self.link)
        self._kind = _KINDS.get(await kind_of(self.link, self.listings) or "", ServedModel)

    async def resolve(self, name: str) -> tuple[str, Json | None]:
        """The name to send, and the model that will answer to it, if any."""
        is_stale = time.monotonic() - self._listed > TRUSTED_SECONDS
        if is_stale or not (self._named(name) or name in self._aliases):
            await self.list_again()
        if is_stale:
            self._listed, self._examining = (
                time.monotonic(),
                {} if self._listed else self._examining,
            )
        if listing := self._named(name):
            return name, listing
        if name not in self._aliases:  # the upstream decides, and these two take any name
            is_lenient = self._kind in (LlamaCpp, Sglang)
            return name, self.default if is_lenient else None
        if not self.default:
            message = f"The upstream serves {self._names}. Name one, or start with --served-model."
            raise ApiError(404, "model_not_found", message, "model")
        return self.default["id"], self.default

    async def model(self, name: str, listing: Json | None) -> ServedModel:
        return await self._examined(listing) if listing else ServedModel(self.link, {"id": name})

    def origin_of(self, listing: Json) -> str | None:
        return model.origin if (model := self.models.get(listing.get("id", ""))) else None

    def distrust(self) -> None:
        """After it has failed, it may come back as another."""
        self._listed = -TRUSTED_SECONDS

    @property
    def default(self) -> Json | None:
        bases = [listing for listing in self.listings if not listing.get("parent")]
        named = filter(None, map(self._named, [self._picked] if self._picked else self._aliases))
        return next(named, bases[0] if len(bases) == 1 and not self._picked else None)

    @property
    def _names(self) -> str:
        return ", ".join(listing["id"] for listing in self.listings) or "no model"

    def _named(self, name: str) -> Json | None:
        return next((listing for listing in self.listings if is_named(listing, name)), None)

    async def _loaded(self) -> list[Json]:
        if self._kind is Ollama:
            running = {each["name"] for each in (await self.link.call("/api/ps"))["models"]}
            return [m for m in self.listings if m["id"] in running or m is self.default]
        statuses = ((m, m.get("status") or {}) for m in self.listings if not m.get("parent"))
        loaded = [m for m, status in statuses if status.get("value", "loaded") == "loaded"]
        return loaded if self._kind is not ServedModel else loaded[:1]

    async def _examined(self, listing: Json) -> ServedModel:
        task = self._examining.get(listing["id"])
        if not task or (task.done() and task.exception()):
            task = self._examining[listing["id"]] = asyncio.create_task(self._examine(listing))
        return await asyncio.shield(task)  # other requests may be waiting for it too

    async def _examine(self, listing: Json) -> ServedModel:
        model = self._kind(self.link, listing)
        await model.examine()
        before = self.models.get(model.name)
        self.models[model.name] = model
        if not before or abilities(before) != abilities(model):
            log.info("%s:\n  %s", model.name, "\n  ".join(abilities(model)))
        return model


def abilities(model: ServedModel) -> list[str]:
    """What an ordinary request gets, in plain sentences."""
    fields = {"messages": [{"role": "user"}], "stream": True}
    if model.renders and not (model.markers or model.switch):
        return ["It does not seem to think, so its replies pass as they are."]
    way, why_not = model.way_to_end(fields), model.why_no_probes(fields)
    if not way:
        return [f"Cannot end thinking, since {why_not}. Replies pass as they are."]
    probing = f"Cannot stop when the model is sure, since {why_not}."
    return [_WAYS[way], probing if why_not else "Stops when the model is sure."]
