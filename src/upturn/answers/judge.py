"""The child process in which Math-Verify runs: a JSON pair a line in, a verdict a line out."""

import faulthandler
import logging
import os
import random
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from upturn.core.child import serve

# Of both signs and many sizes, so that |x| is not x, nor max(x, 10) equal to 10.
SAMPLE_SIZES = (0.7, -1.3, 2.9, -0.2, 37.0, -23.0)
DIGITS = 40

_MARKED_UNIT = re.compile(r"(?<![_{])\\(?:text|mathrm|mbox)\s*\{[^{}]*\}(?:\^\S+)?$")
_refused: list[str] = []


class Unreadable(Exception):
    pass


def equivalent(answer: str, gold: str) -> bool:
    ours, theirs = _parse(answer), _parse(gold)
    if _is_solved_for_zero(ours) and not isinstance(theirs, sympy.Rel):
        return False  # Math-Verify would take the whole equation for its right side
    are_formulas = all(
        isinstance(each, sympy.Expr) and not each.is_Matrix for each in (ours, theirs)
    )
    # Sampling is quick, and Math-Verify takes any error in its simplifying for "unequal".
    if are_formulas and (sampled := _equal_at_sample_points(ours, theirs)) is not None:
        return sampled
    if isinstance(ours, sympy.Eq) and isinstance(theirs, sympy.Eq) and _proportional(ours, theirs):
        return True
    # Gold goes first: the comparison is not symmetric.
    if not verify(
        theirs, ours, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True
    ):
        return False
    # Math-Verify rounds to six decimals, at which all tiny numbers are equal.
    if are_formulas and ours.is_number and theirs.is_number:
        first, second = (complex(value.evalf(30)) for value in (ours, theirs))
        if max(abs(first), abs(second)) < 1e-3:
            return abs(first - second) <= 1e-5 * abs(second)
    return True


def refuse_to_evaluate_text() -> None:
    """SymPy runs any string that it is handed as Python. From now on it takes only numerals.

    A module that is being imported may still hand it strings, since those are its own.
    """
    stringify = sympy_parser.stringify_expr

    def numerals_only(text: str, *context: Any) -> str:
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        if not (
            re.fullmatch(r"[-+\d.eE/ ]*", text)
            or any(name.startswith("<frozen importlib") for name in callers)
        ):
            _refused.append(text)
            raise ValueError("A model's text is not code.")
        return stringify(text, *context)

    sympy_parser.stringify_expr = numerals_only


def _parse(text: str) -> Any:
    # Math-Verify would drop any last letter that can be a unit, such as the t of "\\cos t".
    config, has_unit = LatexExtractionConfig(), bool(_MARKED_UNIT.search(text))
    config = replace(
        config, normalization_config=replace(config.normalization_config, units=has_unit)
    )
    # Boxed, because a bare "2\sqrt{3}" is read as 2.
    parsed = parse(
        f"\\boxed{{{text}}}",
        [config],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
        raise_on_error=True,
    )
    if not parsed:
        raise Unreadable
    return parsed[0]


def _is_solved_for_zero(formula: Any) -> bool:
    return isinstance(formula, sympy.Eq) and formula.rhs == 0 and formula.lhs.is_Add


def _samples(*formulas: Any) -> list[list[Any]] | None:
    """The formulas' values at some points. None if they have no variable, or no such values."""
    symbols = {symbol for formula in formulas for symbol in formula.free_symbols}
    if not symbols or not all(symbol.is_Symbol for symbol in symbols):
        return None
    if any((f.is_Symbol and len(f.name) > 1) or f.has(sympy.Sum, sympy.Product) for f in formulas):
        return None
    exact = [
        f.xreplace({x: sympy.Rational(str(x)) for x in f.atoms(sympy.Float)}) for f in formulas
    ]
    found = []
    for size in SAMPLE_SIZES:
        draws = {symbol: random.Random(f"{symbol.name} {size}") for symbol in symbols}
        point = {
            symbol: sympy.Float(size * rng.uniform(0.5, 1.5) * rng.choice((1, 1, -1)), 2 * DIGITS)
            for symbol, rng in draws.items()
        }
        values = [formula.xreplace(point).evalf(DIGITS) for formula in exact]
        if not all(part.is_Number and part.is_finite for v in values for part in v.as_real_imag()):
            return None
        found.append(values)
    return found


def _close(first: Any, second: Any) -> bool:
    scale = max(abs(first), abs(second))
    cancelled = scale < 1e-60 and 0 in (first, second)
    return bool(cancelled or abs(first - second) <= 1e-25 * scale)


def _equal_at_sample_points(first: Any, second: Any) -> bool | None:
    values = _samples(first, second)
    if values is None:
        return None
    if all(_close(*pair) for pair in values):
        return True
    # A decimal may be a rounding, which Math-Verify allows for.
    return None if first.has(sympy.Float) or second.has(sympy.Float) else False


def _proportional(first: Any, second: Any) -> bool:
    """Whether one equation is the other, rearranged and scaled."""
    sides = [side for equation in (first, second) for side in equation.args]
    if not all(isinstance(side, sympy.Expr) and not side.is_Matrix for side in sides):
        return False
    values = _samples(first.lhs - first.rhs, second.lhs - second.rhs)
    if not values or 0 in values[0]:
        return False
    return all(
        _close(sympy.expand(a * values[0][1]), sympy.expand(b * values[0][0])) for a, b in values
    )


def _verdict(answer: str, gold: str) -> bool | str:
    """A string names why there is none."""
    _refused.clear()
    try:
        verdict = equivalent(answer, gold)
    except Unreadable:
        return "unreadable"
    except Exception:  # sympy can raise nearly anything on a model's text
        return "failure"
    return "failure" if _refused and not verdict else verdict


def _verdicts(pairs: Iterator[Any], time_limit: float) -> Iterator[bool | str | None]:
    """The first message only asks whether it is ready."""
    logging.disable()  # it warns that its own time limits are off
    # These build the parser and load SymPy's lazy parts, which must not count against an answer.
    equivalent("\\sqrt{2}+1", "\\frac{3}{\\pi}")
    refuse_to_evaluate_text()
    yield next(pairs)
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        for pair in pairs:
            # For an orphan where there is no SIGIO. Its parent would have stopped it by then.
            faulthandler.dump_traceback_later(2 * time_limit, file=nowhere, exit=True)
            verdict = _verdict(*pair)
            faulthandler.cancel_dump_traceback_later()
            yield verdict


if __name__ == "__main__":
    serve(_verdicts)
