"""Orders prefills so that a block-based prefix cache computes every prefix once.

Such a cache is consulted only when a request is submitted, so prompts that are submitted together
each compute the prefix they share. Here one of them goes first and the others wait a step.
"""

from collections import OrderedDict

from upturn.engines.protocol import TokenIds


class PrefixPlan:
    def __init__(self, block_tokens: int, capacity_blocks: int) -> None:
        self._block_tokens = block_tokens
        self._capacity_blocks = capacity_blocks
        self._computed: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._computing: set[int] = set()

    def blocks(self, prompt_ids: TokenIds) -> list[int]:
        """A name for each whole block, which covers everything before the block too."""
        names = [0]
        for end in range(self._block_tokens, len(prompt_ids) + 1, self._block_tokens):
            names.append(hash((names[-1], prompt_ids[end - self._block_tokens : end])))
        return names[1:]

    def must_wait(self, blocks: list[int]) -> bool:
        return not self._computing.isdisjoint(blocks)

    def num_missing(self, blocks: list[int]) -> int:
        return sum(block not in self._computed for block in blocks)

    def start(self, blocks: list[int]) -> int:
        """Note that a prefill begins, and return how many of its tokens should be cached."""
        missing = [block for block in blocks if block not in self._computed]
        self._computing.update(missing)
        return (len(blocks) - len(missing)) * self._block_tokens

    def abandon(self, blocks: list[int]) -> None:
        self._computing.difference_update(blocks)

    def finish(self, blocks: list[int]) -> None:
        self._computing.difference_update(blocks)
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._computed[block] = None
            self._computed.move_to_end(block)
        while len(self._computed) > self._capacity_blocks:
            self._computed.popitem(last=False)
