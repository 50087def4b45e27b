"""Tells thinking that goes in circles."""

# In characters, since not every script has words. A long derivation repeats single formulas, but
# seldom a whole page twice over.
PASSAGE_CHARS, PASSAGES, REPEATED_SHARE = 64, 24, 0.9


def loops(text: str) -> bool:
    """Whether nearly all of the last page has been written twice before."""
    ends = range(len(text), PASSAGE_CHARS, -PASSAGE_CHARS)[:PASSAGES]
    repeated = sum(text.count(text[end - PASSAGE_CHARS : end]) > 2 for end in ends)
    return repeated >= REPEATED_SHARE * PASSAGES
