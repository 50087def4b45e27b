"""An option's letter as an answer: `B`, `(b)`, `**C**, because…`, `A and D`."""

import re

from upturn.answers.spans import REASON, Span

_LETTER = r"[*_$]*(?:\\\()?(?:\\text\w*\{)?[([]?(%s)[)\]]?\}?(?:\\\))?[*_$]*"
# What may follow a letter that is no word or variable. CJK text needs no space before it.
_THEN = (
    rf"(?=\s*$|\s*[\u2e80-\uffff]|[.,;:!]|\s*\n|\s+\(|\s+[-–—]\s+[A-Za-z]{{2}}"
    rf"|\s+(?:{REASON}|is|and|or)\b)"
)
_FIRST = re.compile(
    rf"(?i:(?:option|choice|letter) |选项)?{_LETTER % '[A-Ja-j]'}"
    rf"(?:(?<=[)\]])|(?<=[)\]]\*\*)|{_THEN})"
)
_FURTHER = re.compile(
    rf"(?:\s*[,、]\s*(?:and |or )?|\s+(?:and|or)\s+){_LETTER % '[A-J]|(?<=[(])[a-j]'}{_THEN}"
)
_FORMULA_OR_INITIALS = re.compile(r"\s*[-+*/^=]\s*[\d(\\]|\. [A-Z]\.")
_LABEL = re.compile(r"[^\W\d][^\n:：]{0,30}[:：][\s*]*(?=\(?[A-J]\W*$)")
_LATER_ITEM = re.compile(r"\n\W{0,4}[B-J][.):]")
_AS_SUBJECT = re.compile(r"\s+(?:is|and|or)\b")
_APPROVED = re.compile(r"(?<!\w)\(?([A-J])\)?\**(?= is (?:the )?(?:correct|right|answer)\b)")


def choice_at(text: str, start: int) -> Span | None:
    first = _FIRST.match(text, start)
    if not first or _FORMULA_OR_INITIALS.match(text, first.end()):
        return None
    letters, end = [first[1].upper() if "(" in first[0] else first[1]], first.end()
    while (further := _FURTHER.match(text, end)) and not _AS_SUBJECT.fullmatch(
        text, further.end(), further.end() + 3
    ):
        letters.append(further[1].upper())
        end = further.end()
    joint = " or " if " or " in text[start:end] else ", "
    return Span(joint.join(letters), start, start + len(text[start:end].rstrip("*_")), "choice")


def unlabelled_choice(text: str, start: int) -> Span | None:
    """A letter that is alone on the last line, opens the response, or is called correct."""
    last_line = max(start, text.rfind("\n") + 1)
    label = _LABEL.match(text, last_line)  # in a language that we do not list
    closing = choice_at(text, label.end() if label else last_line)
    if closing and not text[closing.end :].strip("*_.。) "):
        return closing
    opening = choice_at(text, start)
    if opening and opening.text.isupper() and opening.text != "I":
        heads_a_list = _LATER_ITEM.search(text, opening.end)
        if not (heads_a_list or _AS_SUBJECT.match(text, opening.end)):
            return opening
    approved = _APPROVED.search(text, last_line) if " is " in text[last_line:] else None
    return Span(approved[1], approved.start(), approved.end(), "choice") if approved else None
