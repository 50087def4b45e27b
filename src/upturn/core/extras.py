"""What the base install lacks, and how to get it."""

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
        raise InputError(
            f"{purpose} needs the extra {extra}. Install it with: pip install 'upturn[{extra}]'"
        )
