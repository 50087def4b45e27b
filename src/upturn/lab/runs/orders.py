"""Which of a question's numbered samples each answer draws on, first, second and so on."""

from upturn.engines.tokens.episode import Order


def side_by_side(group: int) -> list[Order]:
    """N answers that share no sample. Their first two samples are among base's 2N."""
    return [range(first, 2**62, group).__getitem__ for first in range(group)]


def rotations(group: int) -> list[list[Order]]:
    """In each list, every one of base's 2N samples comes first once, and second once.

    So no sample's luck favours starting again. Up to N = 2, these are all the orders there are.
    """
    size = 2 * group

    def order(first: int, offset: int) -> Order:
        return lambda n: (first + n * offset) % size if n < 2 else first + (n - 1) * size

    offsets = dict.fromkeys((group, 1, size - 1))
    return [[order(first, offset) for first in range(size)] for offset in offsets]
