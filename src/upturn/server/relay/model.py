"""One of the upstream's models: what it lets us do, found by asking it to render prompts.

This class is a server that we do not know, of which nothing can be found out. Each kind extends it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

from upturn.core.errors import UpstreamError
from upturn.core.files import Json
from upturn.core.thinking import SWITCHES, Markers, Thinking, markers_in
from upturn.engines.servers.discovery import unpackaged
from upturn.engines.servers.link import Link
from upturn.server.asked import has_images, has_tools

# How an assistant's message holds thinking: in a field, or in its content, which may be left
# without the opening marker where the prompt has that.
Form = Literal["field", "inline", "bare"]
# How thinking is ended: the message is continued after it, the upstream keeps to a budget by
# itself, or a new turn asks for the reply with thinking off.
Way = Literal["continuation", "own_budget", "turn"]

_THOUGHT = "Let me think about upturn"
_GAPS = ("", "\n", "\n\n", " ", "\n ", "\n\n ")
_UNSTREAMABLE = ("best_of", "use_beam_search", "prompt_logprobs", "audio")


class Completed(NamedTuple):
    pieces: list[str]  # the text of each token
    logprobs: tuple[float, ...] | None


class ServedModel:
    kind: ClassVar[str] = "a server of an unknown kind"
    watching: ClassVar[Json] = {}  # fields that make a stream count its tokens
    empty_content: ClassVar[str | None] = None  # in a reply that has none
    # It has one place for a trace's KV cache, so a stream must leave that to its probe.
    pauses: ClassVar[bool] = False

    def __init__(self, link: Link, listing: Json) -> None:
        self.link, self.listing, self.name = link, listing, str(listing["id"])
        self.origin = unpackaged(listing.get("root") or self.name)  # its name on the Hub, at best
        self.context: int | None = listing.get("max_model_len")
        self.slots: int | None = None
        self.parses = True  # whether it is known to put thinking in a field of its own
        self.has_own_budget = False
        self.renders = False
        self.markers: Markers | None = None
        self.opens = False  # whether its prompt opens the thinking
        self.switch: str | None = None
        self.closed_form: Form | None = None
        self.open_form: Form | None = None
        self.probes = False
        self._padding = ["", ""]  # that a field of thinking needs, before it and after

    async def examine(self) -> None:
        """It generates one token at most. Only a fault that may pass is raised."""
        with suppress(Unable):
            await self.describe()
            await self._examine_template()

    async def describe(self) -> None:
        """Sets what the server says of itself."""

    async def render(self, fields: Json) -> str:
        """A request's prompt. Where the server gives token IDs, each is one character."""
        raise Unable

    async def spell(self, text: str) -> str:
        """As `render` would give it."""
        return text

    async def complete(self, fields: Json, prompt: str, tokens: int) -> Completed:
        """Greedily, after a rendered prompt, with the adapter that the request names."""
        raise Unable

    async def find_markers(self, rendered: Sequence[str]) -> Markers | None:
        return markers_in("".join(rendered))

    async def ask(self, path: str, body: Json | None = None) -> Json:
        """For a route that this server, or its template, may not support."""
        try:
            return await self.link.call(path, body)
        except UpstreamError as error:
            if error.status in (401, 403, 408, 429) or error.status > 501:
                raise
            raise Unable from error

    def streams(self, fields: Json) -> bool:
        """Whether we can watch a request's reply as it is written."""
        return bool(fields.get("stream")) or (
            self.renders and not any(map(fields.get, _UNSTREAMABLE))
        )

    def way_to_end(self, fields: Json) -> Way | None:
        if not (self.renders and self.streams(fields)) or _is_continued(fields):
            return None
        if self.closed_form and self.may_continue(fields):
            return "continuation"
        return "own_budget" if self.has_own_budget else "turn" if self.switch else None

    def why_no_ending(self, fields: Json) -> str:
        if not self.renders:
            return "the upstream does not show its prompts"
        if _is_continued(fields):
            return "the request continues a message of its own"
        if not self.streams(fields):
            return "the upstream cannot stream this request"
        return "the upstream cannot go on from the thinking here"

    def why_no_probes(self, fields: Json) -> str | None:
        if self.way_to_end(fields) != "continuation":
            return self.why_no_ending(fields)
        if not self.probes:
            return "the upstream gives no log-probabilities"
        if has_tools(fields):
            return "a sure answer might take the place of a tool call"
        if has_images(fields):
            return "a probe cannot carry images"
        if self.pauses and self.slots == 1 and not self.may_pause(fields):
            return "the upstream has one slot, and this request cannot leave it to a probe"
        return None

    def may_continue(self, fields: Json) -> bool:
        return True

    def may_pause(self, fields: Json) -> bool:
        """After a pause, a seed would give another reply than the upstream's own."""
        return self.pauses and bool(self.open_form) and fields.get("seed") in (None, -1)

    def with_effort(self, fields: Json, effort: str) -> Json:
        return {**fields, "reasoning_effort": "low" if effort == "minimal" else effort}

    def switched(self, fields: Json, on: bool) -> Json:
        return with_options(fields, {self.switch or SWITCHES[0]: on})

    def with_own_budget(self, fields: Json, tokens: int) -> Json:
        raise NotImplementedError

    async def continued(self, fields: Json, thought: str, content: str | None) -> Json:
        """A request that goes on after the thinking, or inside it if there is no `content`."""
        form = self.open_form if content is None else self.closed_form
        assert form
        return self.prefilled(fields, form, thought, content)

    def prefilled(self, fields: Json, form: Form, thought: str, content: str | None) -> Json:
        padded = self._padding[0] + thought + self._padding[1] * (content is not None)
        message = {"reasoning": padded, "reasoning_content": padded, "content": content or ""}
        if form != "field":
            thinking = self.thinking
            ending = "" if content is None else thinking.closing_text + content
            message = {"content": thinking.opening_text * (form == "inline") + thought + ending}
        messages = [*fields["messages"], {"role": "assistant", **message}]
        flags = {"continue_final_message": True, "add_generation_prompt": False}
        return {**fields, "messages": messages, **flags}

    async def opens_thinking(self, prompt: str) -> bool:
        opening = self.thinking.markers.opening
        return prompt.endswith(tuple([await self.spell(opening + gap) for gap in ("", "\n")]))

    @property
    def thinking(self) -> Thinking:
        return Thinking(self.markers, True) if self.markers else Thinking()

    async def _examine_template(self) -> None:
        fields: Json = {"model": self.name, "messages": [{"role": "user", "content": "Hello"}]}
        rendered = [await self.render(fields)]
        self.renders = True
        for self.switch in SWITCHES:
            with suppress(Unable):
                off, on = [await self.render(self.switched(fields, each)) for each in (False, True)]
                if off != on:
                    fields, rendered = self.switched(fields, True), [on, off]
                    break
        else:
            self.switch = None
        with suppress(Unable):
            rendered.append(await self.render(self.prefilled(fields, "field", _THOUGHT, "")))
        if markers := await self.find_markers(rendered):
            is_tight = rendered[0].endswith(await self.spell(markers.opening))
            self.markers = replace(markers, padding="") if is_tight else markers
            self.opens = await self.opens_thinking(rendered[0])
            # Without the model's own padding, the KV cache would be lost from the first token on.
            touching = (markers.opening + _THOUGHT, _THOUGHT + markers.closing)
            is_bare = [await self.spell(each) in rendered[-1] for each in touching]
            self._padding = [self.markers.padding * each for each in is_bare]
            self.closed_form = await self.find_form(fields, rendered[0], "")
            self.open_form = await self.find_form(fields, rendered[0], None)
            self.probes = bool((await self.complete(fields, rendered[0], 1)).logprobs)

    async def find_form(self, fields: Json, prompt: str, content: str | None) -> Form | None:
        """The first whose prompt is the request's own, then our thinking, and nothing else."""
        markers = self.thinking.markers
        # A first token or a last may join its neighbour.
        thought, kept = (await self.spell(_THOUGHT))[1:], prompt[:-1]
        opening, closing = await self.spell(markers.opening), await self.spell(markers.closing)
        endings = [""]
        if content is not None:
            endings = [await self.spell(markers.closing + gap) for gap in _GAPS]
        forms: tuple[Form, ...] = ("field", "inline", "bare")
        for form in forms:
            with suppress(Unable):
                whole = await self.render(self.prefilled(fields, form, _THOUGHT, content))
                before, found, after = whole.removeprefix(kept).partition(thought)
                after = after.removeprefix(await self.spell("\n"))
                is_opened = opening in prompt[-len(opening) - 2 : -1] + before
                is_ours = found and closing not in before and after in endings
                if whole.startswith(kept) and is_opened and is_ours:
                    return form
        return None


class Unable(Exception):
    """The upstream lacks a route, or its template refuses a message."""


def with_options(fields: Json, options: Json) -> Json:
    given = fields.get("chat_template_kwargs") or {}
    return {**fields, "chat_template_kwargs": {**given, **options}}


def _is_continued(fields: Json) -> bool:
    own = any(map(fields.get, ("continue_final_message", "chat_template", "echo")))
    is_unopened = fields.get("add_generation_prompt") is False
    return own or is_unopened or fields["messages"][-1].get("role") == "assistant"
