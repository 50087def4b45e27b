"""Whether a request asks for a short answer that can be judged. In doubt, it does not."""

import re

# Of a long message, the request stands at the start or the end.
_EDGE_CHARS = 4000

_SENTENCE = r"(?:^|[.?!:\n]\s{0,4})(?:please,? |(?:can|could|would|will) you (?:please )?)?"
_OPEN_TASK = re.compile(
    _SENTENCE + r"(?:write|compose|draft|rewrite|explain|describe|summari[sz]e|translate|list|"
    r"generate|create|implement|fix|debug|refactor|suggest|recommend|plan|brainstorm|compare|"
    r"discuss|review|proofread|design|teach|outline|help me|make (?:me|a)|tell me (?:a|about)|"
    r"give (?:me|us)|why|how (?:do|does|can|should|would|to)|(?:what )?should)\b"
    # These only say how a problem's answer is to be given.
    r"(?! (?:your|the) (?:final )?(?:answer|reasoning|steps|work|result))"
    r"|```|\bshould (?:i|we)\b|\b(?:best|good|your) (?:ways?|advice|opinion|tips)\b"
    r"|\bdo you (?:think|recommend|suggest)\b|\b(?:differences between|pros and cons|advantages)\b"
    r"|\bwhat (?:happened|(?:\w+ ){1,2}wrong|are some|do you know)\b|\bwhich is (?:better|best)\b",
    re.I,
)
_HOW_MUCH = re.compile(
    r"\bhow (?:many|much|long|far|old|fast|tall|high|deep|wide|heavy|big|large|often)\b", re.I
)
_ASKS_FOR_A_VALUE = re.compile(
    _HOW_MUCH.pattern
    + r"|\b(?:what|which|find|compute|calculate|evaluate|solve|simplify|determine|express|convert|"
    r"factori[sz]e|factor|expand|estimate|add|subtract|multiply|divide|round|enter)\b"
    r"|(?:=|\bis|\bbe|\bequals?|\bequal to) ?[?:_.…]* ?$",
    re.I,
)
_FORMULA = re.compile(
    r"\$[^\s$\d][^$\n]{0,200}\$|\$\d[^$\n]{0,200}[^\s$]\$|\\[(\[]|\\frac"
    r"|[\w)] ?[+*×÷^=] ?[-\d(]|\d (?:[-/x]|plus|minus|times) \d|\b(?:root|factorial) of \d"
)
_NUMBER = re.compile(
    r"\d+(?:[.,:]\d+)*|\b(?:one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|"
    r"\w{3,5}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand|million|dozen|"
    r"half|twice|double|triple|third|quarter)\b",
    re.I,
)
# Numbers that name a thing and count nothing: a year, a version, a model.
_LABEL = re.compile(
    r"(?i:\b(?:in|between|since|from|until|of) (?:1\d|20)\d\d\b(?: (?:and|to) \d{4}\b)?"
    r"|\b(?:version|error|code|chapter|v) ?\d[\d.]*)|(?<=[a-z,] )[A-Za-z]*[A-Z]\w* \d[\d.]*\b"
    r"(?= (?:or|and|vs|to)\b|[,?])"
)
_OPTIONS = re.compile(r"(?<!\w)A[).:].{1,400}?(?<!\w)B[).:].{1,400}?(?<!\w)C[).:]", re.S)


def has_short_answer(message: str) -> bool:
    """It knows English, and formulas in any language."""
    if len(message) > 2 * _EDGE_CHARS:
        message = f"{message[:_EDGE_CHARS]}\n{message[-_EDGE_CHARS:]}"
    if "\\boxed" in message:
        return True
    if _OPEN_TASK.search(message):
        return False
    asks = bool(_ASKS_FOR_A_VALUE.search(message))
    if _OPTIONS.search(message) or _FORMULA.search(message):
        return asks or "?" in message or "？" in message
    counted = message if _HOW_MUCH.search(message) else _LABEL.sub("", message)
    return asks and len(_NUMBER.findall(counted)) >= 2
