"""Where a stated answer begins and ends: a number, a formula, a list, or some words."""

import re
import string
from dataclasses import dataclass
from typing import Literal

from upturn.answers import notation, units
from upturn.answers.spelled import spelled

MAX_SPAN_CHARS = 1200

NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d_)])[-−]\\?\$?)?"
    r"(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+:\d\d\b|(?:\d+ )?\d+/\d+"
    r"|(?:\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|(?<![\w.])\.\d+)"
)
# A dollar sign opens mathematics unless it is money: "$5 and $6" is no formula.
_MATH = r"(?<!\\)\$\$[^$]+\$\$|(?<!\\)\$(?=\S)[^$\n]+?(?<=[^\s\\])\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
REASON = (
    r"because|since|as|which|due|given|whereas|while|but|however|therefore|thus|hence|so"
    r"|(?:and )?not|weil|da|denn|car|parce|porque|pois|perché"
)
_TOKEN = re.compile(
    rf"(?P<math>{_MATH})"
    r"|(?P<end>(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)(?<!\bSt)(?<!\b[A-Z])\.(?=[*_]*(?:\s|$))"
    r"|(?<!\d)!(?=\s|$)|[?。！？\n])"
    r"|(?P<space>[^\S\n]+|(?<!\w)(?:\*\*|__)|\*\*(?![\d(])|`)"
    r"|(?P<join>[,;，、]|(?:and|or)\b)"
    r"|(?P<number>\d+:\d\d\b|\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d*\.?\d+(?:e[-+]?\d+)?)"
    r"|(?P<text>\\(?:text\w*|mbox|mathrm)\s*\{[^{}]*\})"
    rf"|(?P<symbol>\\[A-Za-z]+|(?:{notation.FUNCTIONS})(?![A-Za-z])|[√∛π∞θ¼-¾⅐-⅞])"
    r"|(?P<open>\\?[([{])|(?P<close>\\?[)\]}])"
    rf"|(?P<sign>\*\*|[-+−–*/×·⋅÷^_=<>≤≥≠≈±∪|!{notation.RAISED}]|(?<=\d):(?=\d))"
    r"|(?P<mark>\\?[$%]|[€£¥₹°]|\\[,;! ])"
    r"|(?P<word>[A-Za-zÀ-ÖØ-öø-ɏ]+(?:['’][a-z]+)?|[^\W\d_]+)|(?P<other>.)",
    re.S,
)
_REASON_AFTER_WORDS = re.compile(
    rf"(?:,\s*|\s+)(?:{REASON})\b|\s+[(–—-]|[:;，]|, (?:it|they|he|she|we|there)\b|です|입니다"
)
_NEXT_WORD = re.compile(
    r"[*$]*(?:\\[)\]])? ?(?P<whole>(?:/|per )?(?P<name>\\?%|[万亿]|[AaPp]\.?[Mm]\b|[A-Za-z]+\b)"
    r"(?:\^\d|[²³])?)"
)
_SHORT_WORD = re.compile(r"th|st|nd|rd|by|my|a[mnst]|any|all|why|try|(?=..).*(?:[eiou]|.a).*", re.I)
_LONE_VARIABLES = set(string.ascii_letters) - set("aAI")
_DELIMITERS = re.compile(r"^\$+|\$+$|^\\[([]|\\[)\]]$")
_ONE_NUMBER = re.compile(rf"(?:\\?\$|[€£¥₹])? ?({NUMBER.pattern}) ?(?:\\?[%$]|[€£¥₹°])?")
_NO_VARIABLE = re.compile(rf"\\text\w*\s*\{{.*?\}}|\\[A-Za-z]+|{notation.FUNCTIONS}")
_EQUALS = re.compile(r"(?<![<>!])=|≈|\\approx")
_ASSIGNMENT = re.compile(r"\\?[A-Za-z]+(?:_\{?\w+\}?)?")

Tokens = list[re.Match[str]]


@dataclass(frozen=True)
class Span:
    text: str
    start: int
    end: int
    kind: Literal["choice", "value", "words"]


def sentence_at(text: str, start: int) -> tuple[list[Span], int]:
    """The values in the sentence that begins here, and where it ends.

    A value is a run of mathematical tokens, which any word of prose ends.
    """
    tokens, end = [], min(len(text), start + MAX_SPAN_CHARS)
    for token in _TOKEN.finditer(text, start, end):
        if token.lastgroup == "end":
            end = token.start()
            break
        tokens.append(token)
    values: list[Span] = []
    run: Tokens = []
    depth = 0
    for index, token in enumerate(tokens):
        kind, after = token.lastgroup, tokens[index + 1 : index + 4]
        depth += (kind == "open") - (kind == "close")
        is_prose = kind == "other" or (kind == "word" and not _is_variable(run, token, after))
        if is_prose or depth < 0 or (token[0] == "(" and depth == 1 and _is_aside(run, after)):
            values += _value_of(text, _without_new_clause(run, token))
            run, depth = [], 0
        elif run or kind not in ("space", "join"):
            run.append(token)
    return values + _value_of(text, run), end


def words_at(text: str, start: int, end: int) -> Span | None:
    """Up to any reason that is given for them."""
    reason = _REASON_AFTER_WORDS.search(text, start, end)
    words = text[start : reason.start() if reason else end].rstrip("*_`\"”'. \r\t")
    bare = words.lstrip("*_`\"“'")
    return Span(bare, start, start + len(words), "words") if bare[:1].isalnum() else None


def number_span(number: re.Match[str]) -> Span:
    bare = _bare(number[0])
    return _with_unit(bare, bare, number.string, number.start(), number.end())


def _bare(number: str) -> str:
    return re.sub(r"\\?\$|\{,\}|,", "", number).replace("−", "-")


def _with_unit(shown: str, compared: str, text: str, start: int, end: int) -> Span:
    """A unit that follows is compared. A word such as "million" is shown too."""
    tail = end
    while word := _NEXT_WORD.match(text, tail):
        name = word["name"].lower()
        is_half_of_day = ":" in shown and name.replace(".", "") in ("am", "pm")
        if not (name.endswith("%") or is_half_of_day or units.qualifies(name)):
            break
        compared, tail = f"{compared} {word['whole']}", word.end()
        if units.SCALES.get(name, 0) > 1:
            shown = compared
    return Span(spelled(shown, compared), start, end, "value")


def _solid(tokens: Tokens) -> Tokens:
    return [token for token in tokens if token.lastgroup != "space"]


def _is_aside(run: Tokens, after: Tokens) -> bool:
    """Whether a bracket opens a remark, as in "72 (48 + 24)" or "(see above)"."""
    before = _solid(run[-3:])
    follows_value = bool(before) and before[-1].lastgroup in ("number", "math", "mark")
    holds_words = bool(after) and after[0].lastgroup == "word" and len(after[0][0]) > 2
    return holds_words or (follows_value and run[-1].lastgroup == "space")


def _is_variable(run: Tokens, word: re.Match[str], after: Tokens) -> bool:
    """A few letters are variables where they touch a formula, and a word where they do not."""
    letters = word[0]
    if not re.fullmatch("[A-Za-z]{1,3}", letters) or _SHORT_WORD.fullmatch(letters):
        return False
    before, following = _solid(run[-2:]), _solid(after)
    touches = bool(before) and run[-1] is before[-1]
    previous = before[-1].lastgroup if before else None
    sign = following[0][0] if following and following[0].lastgroup == "sign" else None
    if previous == "number" and units.qualifies(letters):
        # "5 m" and "5 m/s" have units, but "5m" and "5 m + 1" have a variable.
        return sign in ("+", "-", "−", "=") or (touches and letters in ("m", "s", "l"))
    if sign and sign not in ("_", "!"):  # but "x-axis" is a word
        return sign != "-" or not re.fullmatch(
            "[a-z]{3,}", following[-1][0] if following[1:] else ""
        )
    if previous is None:
        return bool(after) and after[0].lastgroup in ("open", "symbol", "sign")
    if previous == "join":
        return bool(following) and following[0].lastgroup in ("close", "join", "sign")
    return touches or previous in ("sign", "symbol", "open") or letters in _LONE_VARIABLES


def _without_new_clause(run: Tokens, prose: re.Match[str]) -> Tokens:
    """In "72, 48 in April and 24 in May", the comma starts a clause and not a list."""
    kinds = [token.lastgroup for token in _solid(run)]
    is_pair = kinds[-2:] == ["join", "number"] and kinds.count("join") == 1 and "open" not in kinds
    if is_pair and _solid(run)[-2][0] == "," and prose[0] in ("in", "of", "from", "for", "on"):
        return run[: run.index(_solid(run)[-2])]
    return run


def _value_of(text: str, run: Tokens) -> list[Span]:
    while run and (run[-1].lastgroup in ("space", "join", "open") or run[-1][0] in "-–*/_=+"):
        run = run[:-1]
    while run and (run[0].lastgroup == "space" or run[0][0] in "*_=/≈!"):
        run = run[1:]
    kinds = {token.lastgroup for token in run}
    if not (kinds & {"math", "number", "symbol", "text"} or {"word", "sign"} <= kinds):
        return []
    shown, compared = _result_of("".join(map(_undecorated, run)).rstrip(". "))
    if number := _ONE_NUMBER.fullmatch(shown):
        is_plain = compared == shown and "%" not in shown
        shown = _bare(number[1])
        compared = shown if is_plain else compared
    return [_with_unit(shown, compared, text, run[0].start(), run[-1].end())]


def _undecorated(token: re.Match[str]) -> str:
    if token.lastgroup == "math":
        return _DELIMITERS.sub("", token[0]).strip()
    if token.lastgroup == "space":  # Markdown's emphasis counts as such
        return " " if token[0].isspace() else ""
    return token[0]


def _result_of(formula: str) -> tuple[str, str]:
    """What to show and what to compare. A calculation gives its result; an equation stays whole."""
    sides = [side.strip() for side in _EQUALS.split(formula)]
    if len(sides) == 1 or _has_variable(sides[-1]):
        return formula, formula
    if not _has_variable(sides[-2]):
        return sides[-1], sides[-1]
    if len(sides) == 2 and _ASSIGNMENT.fullmatch(sides[0]):
        return sides[-1], formula if len(notation.items(sides[-1])[1]) == 1 else sides[-1]
    return formula, formula


def _has_variable(formula: str) -> bool:
    return bool(re.search("[A-Za-z]", _NO_VARIABLE.sub("", formula)))
