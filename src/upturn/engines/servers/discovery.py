"""What kind of server this is, and which models it serves, as far as it says."""

import re
from collections.abc import AsyncIterator
from contextlib import suppress

from upturn.core.errors import UpstreamError
from upturn.core.files import Json
from upturn.engines.servers.link import Link

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_PACKAGING = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/|(?:-GGUF)?(?::.*)?$", re.I)


async def listings_of(link: Link) -> list[Json]:
    listed = await link.call("/v1/models")
    try:
        return [{**each, "id": each["id"] + ""} for each in listed["data"] or ()]
    except (KeyError, TypeError):
        raise UpstreamError(f"{link.url} does not list its models as OpenAI's API does.") from None


async def kind_of(link: Link, listings: list[Json]) -> str | None:
    """Ollama gives a model's publisher as its owner."""
    for kind in ("vllm", "sglang", "llamacpp"):
        if any(str(listing.get("owned_by")).startswith(kind) for listing in listings):
            return kind
    with suppress(UpstreamError):
        return "ollama" if "version" in await link.call("/api/version") else None
    return None


def is_named(listing: Json, name: str) -> bool:
    """SGLang names an adapter after its base model."""
    is_adapter = listing.get("owned_by") == "sglang" and name.startswith(f"{listing['id']}:")
    return is_adapter or listing["id"] in (name, f"{name}:latest")


def unpackaged(name: str) -> str:
    """`hf.co/Owner/Model-GGUF:Q4_0` is `Owner/Model`."""
    return name if name.startswith(("/", ".")) else _PACKAGING.sub("", name)


async def origins(link: Link, wanted: str | None) -> AsyncIterator[str]:
    """Folders and Hub IDs that its model may have come from. Faults are left to its engine."""
    with suppress(UpstreamError, ValueError, KeyError, TypeError):
        listings = await listings_of(link)
        [listing] = [each for each in listings if not wanted or is_named(each, wanted)]
        names, kind = [listing.get("root"), listing["id"]], await kind_of(link, listings)
        if kind == "sglang":
            names.insert(0, (await link.call("/server_info")).get("model_path"))
        elif kind == "ollama":
            facts = (await link.call("/api/show", {"model": listing["id"]}))["model_info"]
            names.insert(0, facts.get("general.base_model.0.repo_url"))
        for name in map(unpackaged, dict.fromkeys(filter(None, names))):
            if name.startswith(("/", ".")) or _HUB_ID.fullmatch(name):
                yield name
