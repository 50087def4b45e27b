"""The words after a number: those that scale it, those that measure it, and mere nouns."""

import re
from fractions import Fraction

SCALES: dict[str, Fraction | int] = {
    "percent": Fraction(1, 100),
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "亿": 10**8,
}
# A unit's spellings, without the plural's s.
_SPELLINGS = """
    s sec second, ms millisecond, min minute, h hr hour, day, week, month, yr year,
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre,
    in inch inche, ft foot feet, yd yard, mi mile, acre, ha hectare,
    mg milligram, g gram, kg kilogram kilo, ton tonne, oz ounce, lb pound,
    ml milliliter millilitre, l liter litre, gal gallon, qt quart, pint, cup,
    cent, dollar usd, euro eur, rad radian, deg degree, celsius, fahrenheit, kelvin
"""
_UNITS = {name: line.split()[0] for line in _SPELLINGS.split(",") for name in line.split()}
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmh": "km/h"}
_POWERS = {"square": "2", "squared": "2", "sq": "2", "²": "2", "cubic": "3", "cubed": "3", "³": "3"}
_WORD = re.compile(r"[^\W\d²³]+|[23²³]")


def _unit(word: str) -> str | None:
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))


def qualifies(word: str) -> bool:
    """Whether a word in a sentence changes what the number before it means."""
    word = word.lower()
    return word != "in" and bool(
        word in SCALES or word in _COMPOUNDS or word in _POWERS or _unit(word)
    )


def measure(text: str) -> tuple[str, ...]:
    """Equal for spellings of one unit, such as `square metres` and `m^2`. Empty for a noun."""
    words = _WORD.findall(" ".join(_COMPOUNDS.get(word, word) for word in text.lower().split()))
    # A symbol that we do not know, such as J or Pa, is a unit all the same.
    units = [_unit(word) or word for word in words if _unit(word) or _is_symbol(word)]
    powers = [_POWERS.get(word, word) for word in words if word in _POWERS or word.isdigit()]
    return (*units, *powers) if units else ()


def _is_symbol(word: str) -> bool:
    return len(word) <= 2 and word.isascii() and word.isalpha() and word not in ("sq", "of", "an")
