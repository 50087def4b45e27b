"""A model's tokenizer and chat template, read from its files with no need of transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2.ext
import jinja2.sandbox
import tokenizers

from upturn.core.files import Json

# It marks what a model is trained on, and adds no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None
    special_tokens: Mapping[str, str]  # by the names that templates use, such as `eos_token`

    @classmethod
    def of_folder(cls, folder: Path, backend: tokenizers.Tokenizer) -> Self:
        def read(name: str) -> Json:
            return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

        settings = read("tokenizer_config.json")
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in {**read("special_tokens_map.json"), **settings}.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = settings.get("chat_template") or read("chat_template.json").get("chat_template")
        if isinstance(template, list):
            template = next((t["template"] for t in template if t["name"] == "default"), None)
        if (file := folder / "chat_template.jinja").is_file():
            template = file.read_text(encoding="utf-8")
        backend.no_truncation()
        backend.no_padding()
        # Settings may name tokens that were added after `tokenizer.json` was written.
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        listed = settings.get("added_tokens_decoder", {})
        added = (tokenizers.AddedToken(**listed[index]) for index in sorted(listed, key=int))
        backend.add_tokens([token for token in added if token.content not in known])
        known |= {token["content"] for token in listed.values()}
        backend.add_special_tokens([text for text in special.values() if text not in known])
        return cls(backend, template, special)

    def __len__(self) -> int:
        return int(self.backend.get_vocab_size())

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    @cached_property
    def added(self) -> dict[str, int]:
        return {t.content: index for index, t in self.backend.get_added_tokens_decoder().items()}

    def id_of(self, name: str) -> int | None:
        """Of a special token, such as `eos_token`."""
        return self.added.get(self.special_tokens.get(name, ""))

    def encode(self, text: str) -> list[int]:
        """A template writes any BOS itself, so none is added."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.backend.decode(list(token_ids), skip_special_tokens=False)

    def render(self, template: str, messages: Sequence[Any], day: date, options: Json) -> str:
        """A prompt that opens the assistant's turn, as transformers would write it."""
        variables = {"tools": None, "documents": None, **self.special_tokens, **options}
        variables |= {"add_generation_prompt": True, "strftime_now": day.strftime}
        return _compiled(template).render(variables, messages=messages)


@lru_cache
def _compiled(template: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's escapes HTML
    plain = _GENERATION_TAG.sub(lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], template)
    return environment.from_string(plain, {"raise_exception": refuse})
