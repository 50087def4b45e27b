"""Puts the double of vLLM where this process finds it, and its children import it."""

from pathlib import Path


def install(patch):
    folder = Path(__file__).with_name("stand_ins")
    patch.syspath_prepend(folder)
    patch.setenv("PYTHONPATH", str(folder), prepend=":")
