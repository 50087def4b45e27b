"""A user's own verifier: loading it, checking what it returns, and telling when it has changed."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Any

from upturn.answers.verify import Grader, Verifier
from upturn.core.errors import InputError
from upturn.core.hashing import digest
from upturn.core.loading import load_object

CustomVerifier = Callable[[str, str], Any]  # (answer, gold)


class CustomGrader:
    """A `Grader`. Gold need not look like an answer here, so only equal texts vote together."""

    def __init__(self, verifier: CustomVerifier | str) -> None:
        """A string is `module:function` or `file.py:function`."""
        self.undecided: dict[tuple[str | None, str], str] = {}
        self._is_loaded = isinstance(verifier, str)
        if isinstance(verifier, str):
            self.name, (self._verifier, file_hash) = verifier, load_object(verifier, "verifier")
        else:
            self.name = getattr(verifier, "__qualname__", "custom")
            # Not its whole file, which may be the very script that starts the run.
            self._verifier, file_hash = verifier, None
        self.fingerprint = digest(file_hash, list(_parts(self._verifier, set())))

    def __call__(self, answer: str | None, gold: str) -> bool:
        if answer is None:
            return False
        try:
            verdict = self._verifier(str(answer), str(gold))
        except Exception as error:
            if not self._is_loaded:  # a Python caller can catch its own
                raise
            raise InputError(
                f"The verifier {self.name} raised {error!r} on the answer {answer[:60]!r}."
            ) from error
        if verdict is None or isinstance(verdict, re.Match):
            return verdict is not None
        if isinstance(verdict, Hashable) and verdict in (True, False):
            return bool(verdict)
        if inspect.iscoroutine(verdict):
            verdict.close()
        raise InputError(
            f"The verifier {self.name} returned {repr(verdict)[:80]}. It must return a boolean, "
            "0 or 1, a regular expression's match, or None."
        )

    def same(self, first: str, second: str) -> bool:
        return first == second

    def close(self) -> None:
        pass


def _parts(value: Any, seen: set[int]) -> Iterator[object]:
    """What decides a verifier's verdicts: its code, its constants, and its module's helpers.

    Lists, dictionaries and other objects are left out, since they may be caches or counters.
    """
    if isinstance(value, str | bytes | int | float | None):
        yield repr(value)
    elif isinstance(value, re.Pattern):
        yield from _parts((value.pattern, value.flags), seen)
    elif isinstance(value, tuple | frozenset):
        for item in value if isinstance(value, tuple) else sorted(value, key=repr):
            yield from _parts(item, seen)
    elif isinstance(value, CodeType):
        yield from _parts((value.co_code, value.co_names, value.co_consts), seen)
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif callable(value) and id(value) not in seen:
        seen.add(id(value))
        function = inspect.unwrap(getattr(value, "__func__", value))
        if not inspect.isfunction(function):
            function = type(value).__call__
        if inspect.isfunction(function):
            used = inspect.getclosurevars(function)
            own = [
                (name, each)
                for name, each in sorted({**used.globals, **used.nonlocals}.items())
                if not callable(each) or getattr(each, "__module__", None) == function.__module__
            ]
            yield from _parts((function.__code__, function.__defaults__, *own), seen)


def grader_for(verifier: CustomVerifier | str | None) -> Grader:
    return CustomGrader(verifier) if verifier else Verifier()
