"""Guesses a sequence's next tokens from its own text, which thinking often repeats."""

from collections.abc import Sequence

LONGEST_MATCH = 6  # a longer one seldom points to another place


def guess(token_ids: Sequence[int], most: int, least_match: int = 1) -> list[int]:
    """What followed the last time that it ended in the same `least_match` tokens, or more."""
    text = "".join(map(chr, token_ids))  # a string can be searched at the speed of C
    for length in range(LONGEST_MATCH, least_match - 1, -1):
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            return list(token_ids[start + length : start + length + most])
    return []
