"""Compares two answers by their kind: letters, words, times, quantities and lists.

What only algebra can settle goes to the `judge`.
"""

import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction

from upturn.answers import notation, units

Judge = Callable[[str, str], bool]  # (answer, gold), both formulas

_DECIMAL = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?)(?:(\d+) ?/ ?(\d+)|\\[dt]?frac\{(\d+)\}\{(\d+)\})")
_IN_BASE = re.compile(r"(\w+)_\{?(\d+)\}?")
_CLOCK = re.compile(r"0?(\d?\d):(\d\d)\s*(?:([AaPp])\.? ?[Mm])?")
_OPTION = re.compile(r"(?i:option |choice )?\(?([A-Za-z])(?:\)[^(]*|[.:] .*)?")
_NAMED_NUMBER = re.compile(r"[A-Z][a-z]+ (\d+)")
_PROSE = re.compile(r"(?:[^\W_]|[ .,'\"&!?]|(?<=[^\W\d])-(?=[^\W\d]{2}))+")
_LONG_WORD = re.compile(
    rf"\b(?!(?:{notation.FUNCTIONS}|[xyz]+)\b)[A-Za-zÀ-ÖØ-öø-ɏ]{{3,}}\b|[^\0-\u03ff]"
)
_TAIL = re.compile(r"(.*?[\d})]|.*?\\pi) ?((?:%|(?<= )[^\W\d_]|[^\0-\u03ff])[^\\()=+*,]*)")
# An option's letter before its value, or a sentence that leads up to its one value.
_LEAD = re.compile(r"\(?[A-J](?:\)[.:]?|:) *(?=\S)|(?:[A-Za-z']+,? ){2,}(?=-?[\d\\])")
_QUALIFIED = re.compile(
    r"\b(?:not|no|cannot|between|except|unless)\b|n't|\b(?:of|by|to|than|least|most|under|over|"
    r"above|below|minus|negative|plus|times|root|from|after|before|every) $",
    re.I,
)
_EULER = re.compile(r"(?<![A-Za-z\\])(?:(?<!\d)e|e(?![-+]?\d))(?![A-Za-z])")
_SYNONYMS = {"true": "yes", "false": "no"}
_NUMBER_WORDS = dict(
    zip(
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "  # noqa: SIM905
        "fifteen sixteen seventeen eighteen nineteen twenty".split(),
        map(str, range(21)),
        strict=True,
    )
)
# A decimal with this many digits is taken as the rounding of a longer value.
_ROUNDED_DIGITS = 6


def equal(answer: str, gold: str, judge: Judge) -> bool:
    if answer == gold:
        return True
    if (verdict := _as_numbers(answer, gold)) is not None:  # most pairs, and quick
        return verdict
    return _equal(notation.plain(answer), notation.plain(gold), judge)


def _equal(answer: str, gold: str, judge: Judge) -> bool:
    ours, theirs = (
        _NUMBER_WORDS.get((words := notation.as_words(text)).lower(), words)
        for text in (answer, gold)
    )
    if ours == theirs:
        return True
    for rule in (_as_numbers, _as_options, _as_times, _as_numerals):
        if (verdict := rule(ours, theirs)) is not None:
            return verdict
    if _is_prose(ours) and _is_prose(theirs) and _key(ours) == _key(theirs):
        return True
    lead = _LEAD.match(ours)
    if lead and not (_QUALIFIED.search(lead[0]) or _LEAD.match(theirs)):
        return equal(ours[lead.end() :], gold, judge)
    if (verdict := _as_lists(ours, theirs, judge)) is not None:
        return verdict
    if (verdict := _as_quantities(answer, gold, judge)) is not None:
        return verdict
    if (named := _NAMED_NUMBER.fullmatch(ours)) and theirs.isdigit():  # "Day 5"
        return named[1] == theirs
    if _is_prose(ours) or _is_prose(theirs):
        return False  # to algebra, a name is a product of letters, equal to all its anagrams
    return judge(_formula(answer, gold), _formula(gold, answer))


def _as_numbers(answer: str, gold: str) -> bool | None:
    if answer.isdecimal() and gold.isdecimal():
        return int(answer) == int(gold)
    first, second = _rational(answer), _rational(gold)
    if first is None or second is None:
        return None
    if first == second or _rounds_to(first, gold) or _rounds_to(second, answer):
        return True
    clean = notation.without_float_noise(answer), notation.without_float_noise(gold)
    return clean != (answer, gold) and _rational(clean[0]) == _rational(clean[1])


def _as_options(answer: str, gold: str) -> bool | None:
    letters = _OPTION.fullmatch(answer), _OPTION.fullmatch(gold)
    if letters[0] and letters[1] and len(gold) <= len("(A)"):
        return letters[0][1].lower() == letters[1][1].lower()
    if re.fullmatch(r"\(?[A-J]\)?", gold) and _DECIMAL.fullmatch(answer):
        return False
    sets = [re.fullmatch(r"[A-J](?:(?:,| and|, and) ?[A-J])+", text) for text in (answer, gold)]
    if any(sets) and re.fullmatch("[A-J]+", gold if sets[0] else answer):  # "A, C" and "AC"
        return set(re.findall("[A-J]", answer)) == set(re.findall("[A-J]", gold))
    return None


def _as_times(answer: str, gold: str) -> bool | None:
    first, second = _CLOCK.fullmatch(answer), _CLOCK.fullmatch(gold)
    if not (first and second):
        return False if any(time and time[3] for time in (first, second)) else None
    halves = {time[3].lower() for time in (first, second) if time[3]}
    return first.group(1, 2) == second.group(1, 2) and len(halves) < 2


def _as_numerals(answer: str, gold: str) -> bool | None:
    first, second = _IN_BASE.fullmatch(answer), _IN_BASE.fullmatch(gold)
    return first.groups() == second.groups() if first and second else None


def _as_lists(answer: str, gold: str, judge: Judge) -> bool | None:
    """Brackets in gold fix the order. Without them, its items may come in any."""
    (our_brackets, ours), (brackets, theirs) = notation.items(answer), notation.items(gold)
    if len(ours) == len(theirs) == 1 or "\\pm" in answer + gold:
        return None

    def same(our: str, their: str) -> bool:
        return equal(our, their, judge)

    if len(theirs) == 1 and " or " in answer and all(same(our, gold) for our in ours):
        return True  # one value in two forms: "1/2 or 0.5"
    if len(ours) != len(theirs):
        # One item can still be a set, a union or an inequality that says the same as the other.
        single = min(ours, theirs, key=len)
        return None if len(single) == 1 and re.search(r"[\\<>=]", single[0]) else False
    if brackets or our_brackets:
        if len(theirs) == 2 and (our_brackets or "()") != (brackets or "()"):
            return False  # a pair may be an interval, whose brackets matter
        return all(map(same, ours, theirs))
    for their in theirs:
        if (match := next((our for our in ours if same(our, their)), None)) is None:
            return False
        ours.remove(match)
    return True


def _as_quantities(answer: str, gold: str, judge: Judge) -> bool | None:
    """A unit matters only where both have one. So does a percent sign: 50% is 0.5, and also 50."""
    (ours, our_tail), (theirs, tail) = _split_tail(answer), _split_tail(gold)
    if not (our_tail or tail):
        return None
    (our_scale, our_unit), (scale, unit) = _meaning(our_tail), _meaning(tail)
    if our_unit and unit and our_unit != unit:
        return False
    if (our_scale == scale or our_scale * scale == units.SCALES["percent"]) and equal(
        ours, theirs, judge
    ):
        return True
    return our_scale != scale and equal(_scaled(ours, our_scale), _scaled(theirs, scale), judge)


def _split_tail(text: str) -> tuple[str, str]:
    """A value, and the words after it."""
    words = notation.as_words(text)
    parts = _TAIL.fullmatch(words)
    if not parts or _is_prose(parts[1]) or re.search(r"-|\d", re.sub(r"\^\S+", "", parts[2])):
        return text, ""
    first = re.split(r"[\s/^]", parts[2])[0]
    # Bare letters are variables, unless they spell a word or a unit of several letters.
    is_word = len(first) > 1 and (units.qualifies(first) or _LONG_WORD.match(first))
    is_marked = re.search(rf"\\(?:text|mbox|mathrm)\w*\s*\{{\s*{re.escape(first)}", text)
    is_unit = (first == "in" or units.qualifies(first)) and _rational(parts[1]) is not None
    is_constant = first in ("i", "e", "pi")
    if not is_constant and (is_word or is_marked or is_unit or not first.isascii() or first == "%"):
        return parts[1], parts[2]
    return text, ""


def _meaning(tail: str) -> tuple[Fraction, tuple[str, ...]]:
    scale, words = Fraction(1), re.sub("[万亿]", r" \g<0> ", tail.replace("%", " percent ")).split()
    while words and (name := words[0].lower().removesuffix("s")) in units.SCALES:
        scale, words = scale * units.SCALES[name], words[1:]
    return scale, units.measure(" ".join(words))


def _scaled(text: str, scale: Fraction) -> str:
    value = _rational(text)
    return f"({text}) \\cdot {scale}" if value is None else str(value * scale)


def _is_prose(text: str) -> bool:
    is_short_word = text.lower() == "no" or (
        len(text) == 2 and text.isalpha() and text[0].isupper()
    )
    return is_short_word or bool(_PROSE.fullmatch(text) and _LONG_WORD.search(text))


def _key(prose: str) -> list[str]:
    letters = (c for c in unicodedata.normalize("NFKD", prose) if not "\u0300" <= c <= "\u036f")
    words = re.findall(r"[^\s.,\"!?-]+", "".join(letters).casefold())
    words = words[1:] if len(words) > 1 and words[0] in ("the", "a", "an") else words
    return [_SYNONYMS.get(word, word) for word in words]


def _formula(text: str, other: str) -> str:
    """`2e-1` is 0.2, unless the other answer shows that e is Euler's number here."""
    meant = r" e \1" if _EULER.search(other) else r" \\times 10^{\1}"
    text = re.sub(r"(?<=\d)[eE]([-+]?\d+)\b", meant, text).replace("10^{+", "10^{")
    return notation.as_formula(text)


def _rational(text: str) -> Fraction | None:
    if _DECIMAL.fullmatch(text):
        return Fraction(text)
    if fraction := _FRACTION.fullmatch(text):
        top, bottom = (int(part) for part in fraction.groups()[1:] if part)
        return Fraction(-top if fraction[1] else top, bottom) if bottom else None
    return None


def _rounds_to(value: Fraction, decimal: str) -> bool:
    digits = re.fullmatch(r"-?(\d*)\.(\d+)", decimal)
    if not digits or len((digits[1] + digits[2]).strip("0")) < _ROUNDED_DIGITS:
        return False
    return round(value, len(digits[2])) == Fraction(decimal)
