"""Between text and token IDs, for the places where a server gives or takes only text."""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

_WORD_JOINER = "\u2060"


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._source = tokenizer
        self._marker_ids = set(tokenizer.get_added_vocab().values())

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

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._source.backend_tokenizer.to_str())

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        names = [name for name in self._source.get_added_vocab() if len(name.strip()) > 1]
        return re.compile("|".join([*map(re.escape, names), "(?!)"]))

    @cached_property
    def _by_piece(self) -> dict[str, int]:
        lead, tokens = self._encode("a"), range(self._tokenizer.get_vocab_size())
        texts = self._tokenizer.decode_batch([[*lead, t] for t in tokens], False)
        return {text[1:]: token for token, text in enumerate(texts) if "\ufffd" not in text}


def _broken(marker: re.Match[str]) -> str:
    return marker[0][0] + _WORD_JOINER + marker[0][1:]
