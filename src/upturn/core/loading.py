"""Imports code that the user has named."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from upturn.core.errors import InputError
from upturn.core.hashing import file_digest


def load_object(name: str, kind: str) -> tuple[Any, str | None]:
    """What `module:name` or `file.py:name` names, and a hash of the file that it is in."""
    source, _, attribute = name.rpartition(":")
    if not (source and attribute):
        raise InputError(f"Name the {kind} as module:function or file.py:function, not {name!r}.")
    is_file = source.endswith(".py")
    folder = str(Path(source).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that no file there is taken for a library
    importlib.invalidate_caches()
    try:
        names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:
        raise InputError(f"Cannot load the {kind} {name}: {error!r}.") from error
    if not callable(found := names.get(attribute)):
        raise InputError(f"Cannot load the {kind} {name}: {source} has no such function.")
    return found, file_digest(Path(names["__file__"])) if names.get("__file__") else None
