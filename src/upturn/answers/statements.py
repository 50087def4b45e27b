"""What a sentence gives as its answer: after a label, or else as a guess."""

import re

from upturn.answers import spans
from upturn.answers.choices import choice_at
from upturn.answers.spans import NUMBER, Span

# A guess, or a calculation that bears on a statement, is looked for this near.
NEAR_CHARS = 2000

_LEAD = re.compile(r"[*_>\s]*(?:(?:therefore|thus|then|indeed|simply|just|clearly),? [*_]*)*")
# After a label, these speak of an answer and give none...
_REMARK = re.compile(
    r"(?:not|in|(?:in)?correct|right|wrong|reasonable|unclear|consistent|based|expressed|rounded"
    r"|verified|confirmed)\b"
)
# ...and these lead up to one, so they are no answer in words.
_WORKING = re.compile(
    r"(?:as|that|what|also|still|given|found|shown|calculated|obtained|derived|computed|determined"
    r"|supposed|expected|the (?:same|following|sum|total|result)|[Tt]o|Let|We|Here|First(?=,))\b"
)
_FIRST_STEP = re.compile(r"(?:Step 1\b|1[.)] +\**[A-Za-z])")
_NAME_WITH_NUMBER = re.compile(
    r"(?!About|Approximately|Around|Exactly|Only|Total)"
    r"(?:[A-Z][a-z]+ )+\d+(?:st|nd|rd|th)?(?:,? \d+)?"
)
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[\n。]")
_IN_A_FORMULA = re.compile(r"\\[a-z]|[√π^×²³]|sqrt")


def stated_at(text: str, label_end: int) -> Span | None:
    lead = _LEAD.match(text, label_end)
    assert lead
    start = lead.end()
    if _REMARK.match(text, start) or ("\n" in lead[0] and _FIRST_STEP.match(text, start)):
        return None
    if choice := choice_at(text, start):
        return choice
    values, end = spans.sentence_at(text, start)
    words = spans.words_at(text, start, end)
    results = [each for each in values if "=" in text[max(start, each.start - 4) : each.end]]
    if values and values[0].start <= start:
        # "48 clips + 24 clips = 72 clips" is one calculation, but a reason's is another.
        own = [result for result in results if not words or result.end <= words.end]
        return (own or values[:1])[-1]
    if words and _are_the_answer(text, words, values):
        return words
    if results:
        return results[-1]
    worked_out = _last_result(text, start)
    return next((each for each in values if each.text == worked_out), values[0] if values else None)


def concluding_value(text: str) -> Span | None:
    """The last number, unless its sentence repeats the last result: "$120 in 4 weeks"."""
    start, line, numbers = max(0, len(text) - NEAR_CHARS), len(text), list[re.Match[str]]()
    while not numbers and line > start:
        end, line = line, max(start, text.rfind("\n", start, line))
        numbers = list(NUMBER.finditer(text, line, end))
    if not numbers:
        return None
    endings = [ending.end() for ending in _SENTENCE_END.finditer(text, line, numbers[-1].start())]
    sentence = endings[-1] if endings else line
    result = _last_result(text, numbers[-1].start())
    found = [spans.number_span(number) for number in numbers if number.start() >= sentence]
    chosen = next((span for span in reversed(found) if span.text == result), found[-1])
    if _IN_A_FORMULA.search(text, max(sentence, chosen.start - 8), chosen.end + 8):
        for value in spans.sentence_at(text, max(sentence, chosen.start - 600))[0]:
            if value.start <= chosen.start < value.end and "=" not in value.text:
                return value
    return chosen


def _are_the_answer(text: str, words: Span, values: list[Span]) -> bool:
    """Rather than a sentence around a value, or the start of a whole solution."""
    if _WORKING.match(words.text) or "=" in text[words.start : words.end + NEAR_CHARS]:
        return False
    holds_value = bool(values) and values[0].start < words.end
    return not holds_value or bool(_NAME_WITH_NUMBER.fullmatch(words.text))


def _last_result(text: str, end: int) -> str | None:
    equals = text.rfind("=", max(0, end - NEAR_CHARS), end)
    result = NUMBER.search(text, equals) if equals >= 0 else None
    return spans.number_span(result).text if result else None
