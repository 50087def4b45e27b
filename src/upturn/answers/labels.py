"""The words with which a response announces its answer, in several languages."""

import re

_NOUNS = """
    answer antwort antwoord réponse respuesta resposta risposta răspuns răspunsul odpowiedź odpověď
    svar svaret vastaus válasz cevap jawaban jawabannya jawapan jibu đáp_án trả_lời
    ответ відповідь απάντηση الإجابة الجواب پاسخ תשובה उत्तर উত্তর సమాధానం คำตอบ
    答案 答え 回答 解答 正解 答 정답 답변 답 option choice
"""
_ANY = [noun.replace("_", " ") for noun in _NOUNS.split()]
_ASCII = [noun for noun in _ANY if noun.isascii()]
_NEEDS_ADJECTIVE = re.compile(r"(?:correct|right|best) $")
_GAP = r"[*_ \t]{0,6}"
_QUALIFIER = r"finale?|correct[ae]?|corret+a|choice|option|here|(?:to|for) (?:the|this|your) \w+"
_COPULA = (
    r"\b(?:is|(?:would|will|should|must) be|ist|lautet|est|es|é|è|este|är|er|adalah|ni|là)\b"
    r"|应该是|[是为為は은는]|คือ|هي|هو|है"
)
_LINK = re.compile(
    rf"(?: (?:{_QUALIFIER}))?{_GAP}"
    rf"(?:(?:{_COPULA}){_GAP}[:：]?|[:：=]|[-–—] |(?P<heading>\r?\n))"
)
_MARKS = re.compile(
    r"^(?:####(?= *[-$\\]*\d)(?! *\d+[.):] +\S)|####(?= *\(?[A-J]\)?\s*$)|A:)", re.M
)


def labels_in(text: str, start: int) -> list[tuple[int, int]]:
    """Where each label begins and ends, the last one first."""
    lowered = text.replace("İ", "I").lower()  # that one letter would become two
    has_marks = "####" in text or "A:" in text  # far quicker than the pattern
    found = [mark.span() for mark in _MARKS.finditer(text, start)] if has_marks else []
    for noun in _ASCII if text.isascii() else _ANY:
        place = lowered.find(noun, start)
        while place >= 0:
            link = _LINK.match(lowered, place + len(noun))
            if link and _is_label(lowered[max(start, place - 24) : place], noun, link):
                found.append((place, link.end()))
            place = lowered.find(noun, place + 1)
    return sorted(found, reverse=True)


def _is_label(before: str, noun: str, link: re.Match[str]) -> bool:
    if noun in ("option", "choice"):
        return bool(_NEEDS_ADJECTIVE.search(before))
    if link["heading"]:  # a line of its own, such as "**Final answer**"
        return before.rpartition("\n")[2].strip("#*_ ") in ("", "final")
    return not (noun.isascii() and before[-1:].isalpha())
