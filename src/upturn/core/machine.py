"""What a run was made on."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

PACKAGES = ("upturn", "torch", "transformers", "openvino", "vllm", "math-verify")


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores"


def software_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
