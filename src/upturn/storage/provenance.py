"""What exactly a run was made from."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from upturn.engines.checkpoint import Checkpoint

PACKAGES = ("upturn", "torch", "transformers", "openvino-genai", "vllm", "math-verify")


def describe_checkpoint(checkpoint: Checkpoint, with_weights: bool = True) -> dict[str, Any]:
    """A server keeps its weights to itself, so there only the tokenizer can be hashed."""
    return {
        "name": checkpoint.name,
        "revision": checkpoint.revision,
        "vocabulary_sha256": checkpoint.vocabulary_hash,
        "files_sha256": checkpoint.file_hashes if with_weights else None,
    }


def software_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
