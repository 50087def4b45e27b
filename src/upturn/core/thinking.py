"""How a model marks its thinking, and the one parser that cuts, grading and the server share."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from upturn.core.finder import Finder

Channel = Literal["content", "reasoning", "markup"]


@dataclass(frozen=True)
class Markers:
    opening: str
    closing: str
    padding: str = ""  # what the model writes between its thinking and a marker


THINK = Markers("<think>", "</think>", "\n")
# gpt-oss writes messages, each behind a header that names its channel.
HARMONY = Markers(
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
)
_HEADER_STARTS, _HEADER_END = ("<|start|>", "<|channel|>", "<|end|>"), "<|message|>"

# Markers that are no pair of tags, each under a token that gives it away.
_IRREGULAR = {
    "<|channel|>": HARMONY,
    "<|channel>": Markers("<|channel>thought", "<channel|>"),
    "<|START_THINKING|>": Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    **dict.fromkeys(("◁think▷", "◁/think▷"), Markers("◁think▷", "◁/think▷")),
    "<|open|>think<|sep|>": Markers(
        "<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>"
    ),
}
KNOWN_MARKERS = (
    *(Markers(f"<{name}>", f"</{name}>", "\n") for name in ("think", "seed:think", "mm:think")),
    Markers("[THINK]", "[/THINK]"),
    *dict.fromkeys(_IRREGULAR.values()),
)
_SIGN = re.compile(
    r"</?(?P<angled>(?:\w{1,16}:)?(?:think|thinking|thought))>|\[/?(?P<squared>THINK)\]|"
    + "|".join(map(re.escape, _IRREGULAR))
)
SWITCHES = ("enable_thinking", "thinking")


class Span(NamedTuple):
    channel: Channel
    start: int
    end: int


@dataclass(frozen=True)
class Thinking:
    """The default is a model with no markers of its own.

    Asked to, such a model may still begin its reply with `<think>`. Anywhere else, that is prose.
    """

    markers: Markers = THINK
    has_markers: bool = False
    opened_by: Literal["model", "prompt"] | None = None  # None for a model that does not think
    switch: str | None = None  # the template's option that turns thinking on and off

    @classmethod
    def of_model(
        cls,
        template: str,
        added_tokens: Iterable[str],
        render: Callable[[Mapping[str, Any]], str],
    ) -> "Thinking":
        """`render` gives a prompt under some options of the template."""
        in_template = markers_in(template)
        markers = in_template or markers_in(" ".join(sorted(added_tokens)))
        switch = next((s for s in SWITCHES if render({s: True}) != render({s: False})), None)
        found = cls(markers or THINK, markers is not None, None, switch)
        if found.is_open_after(render({switch: True} if switch else {}).rstrip()[-64:]):
            return replace(found, opened_by="prompt")
        # A vocabulary alone shows nothing: Qwen3's instruct models have the tokens too.
        return replace(found, opened_by="model" if in_template or switch else None)

    @classmethod
    def of_text(cls, text: str) -> tuple["Thinking", bool]:
        """For a response whose model is unknown. Also says whether its prompt opened a block."""
        markers = markers_in(text)
        if markers is None:
            return UNMARKED, False
        opened, closed = text.find(markers.opening), text.find(markers.closing)
        if markers == HARMONY:
            return cls(markers, _HEADER_END in text), False
        return cls(markers, closed >= 0), closed >= 0 and not 0 <= opened < closed

    @property
    def has_headers(self) -> bool:
        return self.has_markers and self.markers == HARMONY

    @cached_property
    def needles(self) -> tuple[str, ...]:
        """The strings at which a channel can change."""
        pair = self.markers.opening, self.markers.closing
        return (*_HEADER_STARTS, _HEADER_END) if self.has_headers else pair

    @property
    def opening_text(self) -> str:
        return self.markers.opening + self.markers.padding

    @property
    def closing_text(self) -> str:
        """Ends the thinking, so that an answer comes next."""
        padding = self.markers.padding
        return padding + self.markers.closing + 2 * padding

    @property
    def closing_before_turn(self) -> str:
        return "" if self.markers == HARMONY else self.closing_text  # a turn ends its message

    @property
    def skipping_text(self) -> str:
        """Put after a prompt, it turns thinking off where the template has no switch."""
        if self.switch or not self.opened_by:
            return ""
        if self.markers == HARMONY:
            return "<|channel|>final<|message|>"
        return self.opening_text * (self.opened_by == "model") + self.closing_text

    def is_open_after(self, prompt_end: str) -> bool:
        return self.has_markers and prompt_end.rstrip().endswith(self.markers.opening)

    def spans(self, text: str, in_think: bool = False, has_turn: bool = False) -> list[Span]:
        """They cover the text, in order."""
        if not any(needle in text for needle in self.needles):
            return [Span("reasoning" if in_think else "content", 0, len(text))]
        spans, start = [], 0
        for channel, part in Sorter(self, in_think, has_turn).feed(text, last=True):
            spans.append(Span(channel, start, start + len(part)))
            start += len(part)
        return spans

    def conclusion(self, text: str, in_think: bool, stopped: bool) -> Span | None:
        """Where an answer may stand: after the thinking, which holds only drafts.

        But a model that `stopped` by itself with nothing after its thinking has concluded there.
        """
        # The text may be anyone's, and so hold several turns.
        for span in reversed(self.spans(text, in_think, has_turn=True)):
            if span.channel != "markup" and text[span.start : span.end].strip():
                return span if span.channel == "content" or stopped else None
        return None


UNMARKED = Thinking()


class Sorter:
    """Gives each part of a text its channel, the same however the text arrives in pieces."""

    def __init__(self, thinking: Thinking, in_think: bool, has_turn: bool = False) -> None:
        """A model thinks before its reply, and again only where the text `has_turn` inserted."""
        self._thinks_again = has_turn and thinking.has_markers
        self.channel: Channel = "reasoning" if in_think else "content"
        self._thinking = thinking
        self._finder = Finder(thinking.needles)
        self._has_content = False
        self._header = ""

    def feed(self, text: str, last: bool = False) -> list[tuple[Channel, str]]:
        """The parts that are now certain. In all they are the whole text."""
        parts: list[tuple[Channel, list[str]]] = []

        def add(channel: Channel, part: str) -> None:
            self._has_content |= channel == "content" and bool(part.strip())
            if parts and parts[-1][0] == channel:
                parts[-1][1].append(part)
            elif part:
                parts.append((channel, [part]))

        for part, marker in self._finder.split(text, last):
            add(self.channel, part)
            if self.channel == "markup":
                self._header += part
            if marker:
                following = self._after(marker)
                add("markup" if following else self.channel, marker)
                self.channel = following or self.channel
        return [(channel, "".join(pieces)) for channel, pieces in parts]

    def _after(self, marker: str) -> Channel | None:
        """None where the marker is only mentioned."""
        if self._thinking.has_headers:
            if marker != _HEADER_END:
                self._header = ""
                return "markup"
            hidden = self._header.lstrip().startswith(("analysis", "commentary"))
            return "reasoning" if hidden else "content"
        if self._has_content and not self._thinks_again:
            return None
        if marker == self._thinking.markers.opening:
            return "reasoning"
        return "content" if self._thinking.has_markers or self.channel == "reasoning" else None


def markers_in(text: str) -> Markers | None:
    sign = _SIGN.search(text)
    if not sign:
        return None
    if name := sign["angled"]:
        return Markers(f"<{name}>", f"</{name}>", "\n")
    if name := sign["squared"]:
        return Markers(f"[{name}]", f"[/{name}]")
    return _IRREGULAR[sign[0]]
