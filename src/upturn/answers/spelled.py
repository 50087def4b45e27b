"""Answers that are shown one way and compared in others."""


class Spelled(str):
    """It is its text to records, replies and custom verifiers. The grader compares its `forms`.

    So the answer `5` can remember that it was `5 hours`, and gold can have aliases.
    """

    forms: tuple[str, ...]


def spelled(text: str, *forms: str) -> str:
    if set(forms) <= {text}:
        return text
    result = Spelled(text)
    result.forms = tuple(dict.fromkeys(forms))
    return result


def forms_of(text: str) -> tuple[str, ...]:
    return text.forms if isinstance(text, Spelled) else (text,)
