"""Which block of the KV cache holds which tokens, so that no prefix is computed twice.

Blocks form a tree, and a sequence is a path from its root. Whole blocks are shared. A block that a
sequence shares only in part is copied, since it will write the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from upturn.engines.protocol import shared_length

BLOCK_TOKENS = 32  # fixed by OpenVINO on CPUs


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)


@dataclass(eq=False)
class Block:
    index: int
    siblings: list["Block"] = field(repr=False)  # itself among them
    token_ids: list[int] = field(default_factory=list)  # those that are computed
    children: list["Block"] = field(default_factory=list, repr=False)
    users: int = 1


@dataclass
class Prefix:
    """The computed tokens of a sequence, in blocks that may have room for more."""

    blocks: list[Block] = field(default_factory=list)
    length: int = 0

    @property
    def whole_blocks(self) -> list[Block]:
        return self.blocks[: self.length // BLOCK_TOKENS]

    def extend(self, token_ids: Sequence[int]) -> None:
        for token in token_ids:
            self.blocks[self.length // BLOCK_TOKENS].token_ids.append(token)
            self.length += 1


class BlockCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._first_blocks: list[Block] = []
        self._untouched = range(capacity)
        self._idle: dict[Block, None] = {}  # the next to be overwritten first
        self._copies: list[tuple[int, int]] = []

    @property
    def room(self) -> int:
        """In blocks that no sequence uses."""
        return len(self._untouched) + len(self._idle)

    def find(self, token_ids: Sequence[int]) -> Prefix:
        """Their longest beginning that is computed. It holds until the cache next changes."""
        found, choices = Prefix(), self._first_blocks
        while choices and found.length == BLOCK_TOKENS * len(found.blocks):
            wanted = token_ids[found.length : found.length + BLOCK_TOKENS]
            lengths = [shared_length(block.token_ids, wanted) for block in choices]
            if not (longest := max(lengths)):
                break
            found.blocks.append(choices[lengths.index(longest)])
            found.length += longest
            choices = found.blocks[-1].children
        return found

    def cost(self, found: Prefix, num_tokens: int) -> int:
        """The room that it would take to hold what was found, and to grow it to so many tokens."""
        return blocks_for(num_tokens) - sum(block.users > 0 for block in found.whole_blocks)

    def hold(self, found: Prefix, num_tokens: int) -> Prefix:
        """A prefix of the caller's own, with room for so many tokens."""
        own = Prefix(found.whole_blocks, found.length - found.length % BLOCK_TOKENS)
        for block in own.blocks:
            block.users += 1
            self._idle.pop(block, None)
        self.grow(own, num_tokens)
        if rest := found.length - own.length:
            source, target = found.blocks[-1], own.blocks[len(found.blocks) - 1]
            self._copies.append((source.index, target.index))
            own.extend(source.token_ids[:rest])
        return own

    def grow(self, prefix: Prefix, num_tokens: int) -> bool:
        """Make room for so many tokens in all, if there is enough."""
        if (lacking := blocks_for(num_tokens) - len(prefix.blocks)) > self.room:
            return False
        for _ in range(lacking):
            siblings = prefix.blocks[-1].children if prefix.blocks else self._first_blocks
            prefix.blocks.append(Block(self._free_index(), siblings))
            siblings.append(prefix.blocks[-1])
        return True

    def release(self, prefix: Prefix) -> None:
        """Its tokens can still be found, until their room is needed."""
        for block in reversed(prefix.blocks):  # so that a block outlives those that follow it
            block.users -= 1
            if not block.users:
                self._idle[block] = None

    def take_copies(self) -> list[tuple[int, int]]:
        """(source, target), to be made in this order before anything more is computed."""
        copies, self._copies = self._copies, []
        return copies

    def _free_index(self) -> int:
        if self._untouched:
            index, self._untouched = self._untouched[0], self._untouched[1:]
            return index
        del self._idle[oldest := next(iter(self._idle))]
        oldest.siblings.remove(oldest)
        return oldest.index
