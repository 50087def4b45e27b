"""Which model a server serves, as far as it says."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress

import httpx

from upturn.core.errors import InputError
from upturn.core.files import Json
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.servers.address import Address

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_PACKAGING = re.compile(r"^(?:https://)?(?:hf|huggingface)\.co/|(?:-GGUF)?(?::.*)?$", re.I)


def served_model(url: str, wanted: str | None) -> str | None:
    """A folder or a Hub ID that opens. Any fault of the server's is left to its engine to name."""
    address = Address.of(url)
    with (
        suppress(httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError),
        httpx.Client(base_url=address.url, headers=address.headers, timeout=30) as http,
    ):
        listings = http.get("/v1/models").json()["data"]
        [listing] = [each for each in listings if not wanted or is_named(each, wanted)]
        for name in _names(listing, http):
            with suppress(InputError):
                found = Checkpoint.open(name).name
                log.info("The server's model is %s.", found)
                return found
    return None


def is_named(listing: Json, name: str) -> bool:
    return listing["id"] in (name, f"{name}:latest")


def _names(listing: Json, http: httpx.Client) -> Iterator[str]:
    names = [listing.get("root"), listing["id"]]
    if listing.get("owned_by") == "sglang":
        names.insert(0, http.get("/server_info").json().get("model_path"))
    elif listing.get("owned_by") not in ("vllm", "llamacpp"):
        facts = http.post("/api/show", json={"model": listing["id"]}).json()["model_info"]
        names.insert(0, facts.get("general.base_model.0.repo_url"))
    for name in dict.fromkeys(filter(None, names)):
        if name.startswith(("/", ".")) or _HUB_ID.fullmatch(name := _PACKAGING.sub("", name)):
            yield name
