"""Brings the ways in which an answer is typed to one: plain LaTeX with no decoration."""

import re
import unicodedata
from decimal import Decimal

FUNCTIONS = "sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|pi"
RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"

_WORDS = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf))\s*\{([^{}]*)\}")
_DECORATION = re.compile(
    r"\\?\$|[€£¥₹`]|\\[,!()[\]]|\\(?:left|right|displaystyle)(?![a-z])|^\*+|\*+(?=\W*$)"
)
# A comma that is set close to what follows it, whatever space was typed after it.
_TIGHT_COMMA = re.compile(r"(?:,\\!|\{,\})\s*")
_SPACE = re.compile(r"\\[ ;:]|\\q?quad|~")
_SIGNS = str.maketrans(
    {
        **{"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/"},
        **{"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "⁄": "/"},
        **{"≠": r"\ne ", "∪": r"\cup ", "√": r"\sqrt", "∛": r"\sqrt[3]", "°": r"^\circ "},
        **{"θ": r"\theta ", "、": ",", "。": ".", "’": "'"},
    }
)
_RAISED = re.compile(f"[{RAISED}]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_BARE_FUNCTION = re.compile(rf"(?<![\\A-Za-z])(?:(?:np|math)\.)?({FUNCTIONS})(?![A-Za-z])")
_TAKES_GROUP = re.compile(r"(\\sqrt(?:\[\d\])?|\^)\s*(?:\(|(-?\d+(?:\.\d+)?))")
_GROUPED = re.compile(r"^-?\d{1,3}([,'\s])\d{3}(?:\1\d{3})*(?=(?:\.\d+)?(?:$|\s*[^\d\s,]))")
_ORDINAL = re.compile(
    r"^(\d+)\^?(\{)?(\\(?:text|mathrm)\{)?(?:st|nd|rd|th)(?(3)\})(?(2)\})(?=$|\s|\\text)"
)
_TIMES_X = re.compile(r"(?<=\d) ?[xX] ?(?=10\^)|(?<=\d) x (?=\d)")
_MIXED_NUMBER = re.compile(r"(?<![\w.^])(\d+) (\d+)/(\d+)")
_COLUMN = re.compile(r"\\begin\{([pb]matrix)\}((?:(?!\\begin)[^&])*)\\end\{\1\}")
_ROW_END = re.compile(r"\\\\(?:\[[^]]*\])?")
_LONG_DECIMAL = re.compile(r"-?\d+\.\d+")


def plain(text: str) -> str:
    text = text.replace("\\\\", "\0")  # a matrix's line break starts no command
    if not text.isascii():
        text = _RAISED.sub(lambda raised: f"^{{{raised[0]}}}", text)
        text = _VULGAR.sub(lambda part: r"\frac{%s}{%s}" % _halves(part[0]), text)  # noqa: UP031
        text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    text = _SPACE.sub(" ", _DECORATION.sub("", _TIGHT_COMMA.sub(",", text.strip())))
    text = _ORDINAL.sub(r"\1", text)
    text = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", _TIMES_X.sub(r"\\times ", text))
    text = text.replace("./", "/").replace("**", "^").replace("<=", r"\le ").replace(">=", r"\ge ")
    text = _braced(text.replace("\\%", "%").replace("\0", "\\\\")).strip().removesuffix(".")
    return _GROUPED.sub(lambda number: number[0].replace(number[1], ""), text.strip())


def as_words(text: str) -> str:
    """Without `\\text{}` and its kin, and with what they held set apart."""
    return " ".join(_WORDS.sub(r" \1 ", text).split()).removesuffix(".").strip()


def as_formula(text: str) -> str:
    return _braced(_BARE_FUNCTION.sub(r"\\\1", text)).replace("%", "\\%")


def items(text: str) -> tuple[str, list[str]]:
    """The brackets around a list, if any, and its items. One value is a list of one."""
    if column := _COLUMN.fullmatch(text):  # a vector, which is as often written in a line
        return "()", [row.strip() for row in _ROW_END.split(column[2]) if row.strip()]
    brackets = ""
    if text[:1] in ("(", "[") and _closing(text, 0) == len(text) - 1:
        brackets, text = text[0] + text[-1], text[1:-1]
    found, depth, start = [], 0, 0
    for sign in re.finditer(r"[([{]|[)\]}]|[,;]\s*(?:(?:and|or)\s)?|\s(?:and|or)\s", text):
        if sign[0] in "([{)]}":
            depth += 1 if sign[0] in "([{" else -1
        elif not depth:
            found.append(text[start : sign.start()].strip())
            start = sign.end()
    return brackets, [*found, text[start:].strip()]


def without_float_noise(text: str) -> str:
    """`0.30000000000000004` becomes `0.3`. Any other text stays."""
    if not _LONG_DECIMAL.fullmatch(text):
        return text
    value = Decimal(text)
    rounded = Decimal(f"{value:.12e}").normalize()
    is_noise = len(text.lstrip("-0.").replace(".", "").rstrip("0")) >= 15
    if is_noise and len(rounded.as_tuple().digits) <= 11 and abs(rounded - value) < 0.001:
        return format(rounded, "f")
    return text


def _halves(vulgar: str) -> tuple[str, ...]:
    return tuple(unicodedata.normalize("NFKC", vulgar).split("⁄"))


def _braced(text: str) -> str:
    """`\\sqrt(7)`, `2^10` and `x^(n+1)` mean what they would with braces."""
    start = 0
    while found := _TAKES_GROUP.search(text, start):
        start = found.end(1)
        if found[2]:
            text = f"{text[:start]}{{{found[2]}}}{text[found.end() :]}"
        elif end := _closing(text, found.end() - 1):
            text = f"{text[:start]}{{{text[found.end() : end]}}}{text[end + 1 :]}"
    return text


def _closing(text: str, start: int) -> int | None:
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] in "([") - (text[index] in ")]")
        if not depth:
            return index
    return None
