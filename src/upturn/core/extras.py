"""What the base install lacks, and how to get it."""

import json
import shlex
from importlib import metadata
from importlib.util import find_spec

from upturn.core.errors import InputError

_MODULES = {
    "lab": ("matplotlib", "pyarrow", "scipy"),
    "local": ("scipy", "torch", "transformers"),
    "ray": ("ray", "torch"),
    "vllm": ("vllm",),
}


def require(extra: str, purpose: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        wanted = shlex.quote(f"upturn[{extra}]{_origin()}")
        raise InputError(f"{purpose} needs the extra {extra}. Get it with: pip install {wanted}")


def _origin() -> str:
    """Where this copy came from (PEP 610). By its name alone, pip might fetch another package."""
    origin = json.loads(metadata.distribution("upturn").read_text("direct_url.json") or "{}")
    if git := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # pip 23 wants a host
        return f" @ {git['vcs']}+{url}@{git['commit_id']}"
    return f" @ {origin['url']}" if origin else ""
