"""Prompts and turn glue, from the model's own chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

import jinja2
import tokenizers

from upturn.core.errors import InputError
from upturn.core.thinking import Thinking
from upturn.engines.decoding import Decoder
from upturn.engines.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]

# Some templates print today's date, which would change every prompt, and every key, overnight.
TEMPLATE_DATE = date(2024, 7, 26)
# Enough of a prompt's end to hold the opening of the assistant's turn.
_OPENING_TOKENS = 64

_RESERVED = {
    *("messages", "tools", "documents", "add_generation_prompt"),
    *("self", "namespace", "raise_exception", "strftime_now"),
}
_TEXTS = ("content", "reasoning", "reasoning_content")
_QUESTION, _ANSWER, _FOLLOW_UP = "UpturnQuestion", "UpturnAnswer", "UpturnFollowUp"
# Unicode reserves these two code points for internal use.
_ESCAPED = re.compile("\ufdd0(\\d+)\ufdd1")


@dataclass(frozen=True)
class Turn:
    """The IDs that close the assistant's turn, add a user's turn and open the next."""

    ids: tuple[int, ...]
    ids_in_think: tuple[int, ...]  # the same, for a cut inside an open think block
    opens_think: bool


class Chat:
    """`think` turns the model's thinking on or off. None leaves that to its template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_options: Mapping[str, Any] | None = None,
        think: bool | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError("The model has no chat template, so it cannot be asked.")
        self._tokenizer = tokenizer
        self._options = dict(template_options or {})
        self._template = self._options.pop("chat_template", None) or tokenizer.chat_template
        added = [text for text in tokenizer.added if text.strip()]
        self._marker = re.compile("|".join(map(re.escape, [*added, "\ufdd0"])))
        question = self._two_turns("")[:1]
        self.thinking = Thinking.of_model(
            self._template, added, lambda options: self._apply_template(question, options)
        )
        self._think = think
        # A system message can switch thinking too, so a prompt's own end says which mode it is in.
        self._openings = {
            mode: self._render(question, mode).partition(_QUESTION)[2]
            for mode in ((think, True, False) if self.thinking.switch else (think, False))
        }
        self._turns = lru_cache(maxsize=64)(self._turn)

    @cached_property
    def close_think_ids(self) -> tuple[int, ...]:
        return self._encode(self.thinking.closing_text, [])

    def single_ids(self, *texts: str) -> tuple[int, ...]:
        """Of those texts that are one token each."""
        encoded = (self._encode(text, []) for text in texts)
        return tuple(ids[0] for ids in encoded if len(ids) == 1)

    def prompt_ids(
        self,
        messages: Messages,
        today: date | None = None,
        thinking: bool = True,
        asked: Mapping[str, Any] | None = None,
    ) -> tuple[int, ...]:
        """Without `thinking` it is turned off. With it, the chat's own setting applies.

        `asked` are one request's template options. Those that do not apply are left out.
        """
        literals: list[str] = []
        escaped = [
            {k: self._escape(v, literals) if k in _TEXTS else v for k, v in message.items()}
            for message in messages
        ]
        think, options = self._think, {}
        for name, value in (asked or {}).items():
            if name in (self.thinking.switch, "enable_thinking"):
                think = value if isinstance(value, bool) else think
            elif name in self._variables and isinstance(value, str | int | float):
                options[name] = self._escape(value, literals) if isinstance(value, str) else value
        return self._encode(self._render(escaped, thinking and think, today, options), literals)

    @cached_property
    def _variables(self) -> set[str]:
        """The template's own, without those that we fill in."""
        names = set(re.findall(r"\w+", self._template)) - _RESERVED
        return {name for name in names if not name.endswith(("_token", "_tokens"))}

    def opens_think(self, prompt_ids: Sequence[int]) -> bool:
        return self.thinking.is_open_after(self.decode(prompt_ids[-_OPENING_TOKENS:]))

    def turn(self, instruction: str, prompt_ids: Sequence[int] = ()) -> Turn:
        """The next turn thinks, or does not, as the one that `prompt_ids` opened."""
        end = self.decode(prompt_ids[-_OPENING_TOKENS:])
        modes = (mode for mode, opening in self._openings.items() if end.endswith(opening))
        return self._turns(instruction, next(modes, self._think))

    def _turn(self, instruction: str, think: bool | None) -> Turn:
        """Rendered around a placeholder, so that no real prefix ever meets the template.

        There is no system message either: some templates would repeat it in the new turn.
        """
        literals: list[str] = []
        marked = self._render(self._two_turns(_FOLLOW_UP), think).partition(_ANSWER)[2]
        closing, follow_up, opening = marked.partition(_FOLLOW_UP)
        if not (closing and follow_up):
            raise InputError(
                "The model's chat template cannot give the turn glue: it does not render an "
                "assistant message and then, set apart from it, a user message."
            )
        rendered = self._render(self._two_turns(self._escape(instruction, literals)), think)
        glue = rendered.partition(_ANSWER)[2]
        return Turn(
            self._encode(glue, literals),
            self._encode(self.thinking.closing_before_turn + glue, literals),
            self.thinking.is_open_after(opening),
        )

    def inline(self, text: str) -> tuple[int, ...]:
        """Words for the assistant's own turn."""
        literals: list[str] = []
        return self._encode(self._escape(text, literals), literals)

    def response_ids(self, text: str) -> tuple[int, ...]:
        """For a response that arrives as text. The markers of its thinking are the model's own."""
        ids: list[int] = []
        for channel, start, end in self.thinking.spans(text):
            part = text[start:end]
            ids += self._encode(part, []) if channel == "markup" else self.inline(part)
        return tuple(ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(token_ids)

    def pieces(self, token_ids: Sequence[int], context: Sequence[int] = ()) -> list[str]:
        """The text that each token adds."""
        decoder = Decoder(self.decode, context)
        pieces = list(map(decoder, token_ids))
        if pieces:
            pieces[-1] += decoder.rest()
        return pieces

    @cached_property
    def markers(self) -> list[str]:
        """The tokens that belong to the template and not to any message."""
        glue = self.turn(_FOLLOW_UP).ids
        added = self._tokenizer.backend.get_added_tokens_decoder().items()
        return [
            t.content for index, t in added if (t.special or index in glue) and t.content.strip()
        ]

    @cached_property
    def _plain(self) -> Any:
        """A tokenizer that knows no markers, and so spells them out."""
        state = json.loads(self._tokenizer.backend.to_str())
        return tokenizers.Tokenizer.from_str(json.dumps({**state, "added_tokens": []}))

    def _two_turns(self, instruction: str) -> Messages:
        return [
            {"role": "user", "content": _QUESTION},
            {"role": "assistant", "content": _ANSWER},
            {"role": "user", "content": instruction},
        ]

    def _render(
        self,
        messages: Messages,
        think: bool | None,
        today: date | None = None,
        asked: Mapping[str, Any] | None = None,
    ) -> str:
        options = dict(asked or {})
        if self.thinking.switch and think is not None:
            options[self.thinking.switch] = think
        if today:
            # Llama 3.1 never asks for the date, and has a day in 2024 unless it is told.
            options.setdefault("date_string", self._options.get("date_string", f"{today:%d %b %Y}"))
        skipping = self.thinking.skipping_text if think is False else ""
        return self._apply_template(messages, options, today) + skipping

    def _apply_template(
        self, messages: Messages, options: Mapping[str, Any], today: date | None = None
    ) -> str:
        day, options = today or TEMPLATE_DATE, {**self._options, **options}
        try:
            return self._tokenizer.render(self._template, messages, day, options)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses these turns: {error}") from error

    def _escape(self, text: str, literals: list[str]) -> str:
        """Set aside markers such as `<|im_end|>` in a user's text, so that they stay text."""

        def set_aside(match: re.Match[str]) -> str:
            literals.append(match[0])
            return f"\ufdd0{len(literals) - 1}\ufdd1"

        return self._marker.sub(set_aside, text)

    def _encode(self, rendered: str, literals: list[str]) -> tuple[int, ...]:
        # The template has written any BOS itself, so the tokenizer must add none.
        ids: list[int] = []
        for index, part in enumerate(_ESCAPED.split(rendered)):
            tokenizer, text = (
                (self._plain, literals[int(part)]) if index % 2 else (self._tokenizer.backend, part)
            )
            ids += tokenizer.encode(text, add_special_tokens=False).ids
        return tuple(ids)
