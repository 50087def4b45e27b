"""Between text and token IDs, for the places where a server gives or takes only text."""

import itertools
import re
from collections.abc import Sequence

from upturn.engines.tokenizer import Tokenizer

_WORD_JOINER = "\u2060"


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        """Its tables are made now, or some later request would wait for them."""
        self._encode, self._decode = tokenizer.encode, tokenizer.decode
        added = tokenizer.added
        self._marker_ids = set(added.values())
        names = [name for name in added if len(name.strip()) > 1]
        self._markers = re.compile("|".join([*map(re.escape, names), "(?!)"]))
        lead, tokens = self._encode("a"), range(len(tokenizer))
        texts = tokenizer.backend.decode_batch([[*lead, t] for t in tokens], False)
        self._by_piece = {text[1:]: t for t, text in enumerate(texts) if "\ufffd" not in text}

    def ids_of(self, piece: str) -> list[int]:
        """For text in the middle of a reply, to which a tokenizer must add no leading space."""
        if piece in self._by_piece:
            return [self._by_piece[piece]]
        return self._encode("\n" + piece)[len(self._encode("\n")) :] or self._encode(piece)

    def text_of(self, token_ids: Sequence[int]) -> str:
        """Text that only spells a marker gets an invisible break, so that it stays text."""
        parts, before = [], list[int]()
        for is_marker, run in itertools.groupby(token_ids, self._marker_ids.__contains__):
            ids = list(run)
            text = self._decode(before + ids)[len(self._decode(before)) :]
            parts.append(text if is_marker else self._markers.sub(_broken, text))
            before = ids[-1:] if is_marker else []
        return "".join(parts)


def _broken(marker: re.Match[str]) -> str:
    return marker[0][0] + _WORD_JOINER + marker[0][1:]
