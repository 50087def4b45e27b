"""Reading and writing the versioned JSON files that users keep."""

import json
from pathlib import Path
from typing import Any

from upturn.common.paths import write_whole
from upturn.errors import InputError


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this upturn reads up to {newest}. "
            "Upgrade upturn."
        )
    return dict(content)


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")
