"""Ollama. To render a prompt it must load the model, and it counts tokens only at the end."""

from collections.abc import Sequence

from upturn.answers.probing import THINKS_ON
from upturn.core.files import Json
from upturn.core.thinking import Markers, markers_in
from upturn.server.asked import is_constrained
from upturn.server.relay.model import Completed, Form, ServedModel, Unable


class Ollama(ServedModel):
    kind = "Ollama"
    empty_content = ""
    pauses = True

    async def describe(self) -> None:
        shown = await self.ask("/api/show", {"model": self.name})
        self.parses = "thinking" in shown.get("capabilities", ())
        self._template = shown.get("template", "")
        self.slots = 1  # it does not say, and that is its default
        await self.ask("/api/generate", {"model": self.name})
        running = (await self.ask("/api/ps"))["models"]
        self.context = next((m["context_length"] for m in running if m["name"] == self.name), None)

    async def find_markers(self, rendered: Sequence[str]) -> Markers | None:
        return markers_in("".join(rendered) + self._template)

    async def render(self, fields: Json) -> str:
        body = {**fields, "stream": False, "max_tokens": 1, "_debug_render_only": True}
        reply = await self.ask("/v1/chat/completions", body)
        if "_debug_info" not in reply:  # the field is unofficial
            raise Unable
        return str(reply["_debug_info"]["rendered_template"])

    async def complete(self, fields: Json, prompt: str, tokens: int) -> Completed:
        options = {"temperature": 0, "num_predict": tokens, "stop": [THINKS_ON]}
        options |= {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
        body = {"model": self.name, "prompt": prompt, "options": options, "logprobs": True}
        reply = await self.ask(
            "/api/generate", body | {"raw": True, "think": False, "stream": False}
        )
        scored = reply.get("logprobs") or []
        pieces = [each["token"] for each in scored]
        pieces += [""] * (reply.get("eval_count", 0) - len(pieces))
        return Completed(pieces, tuple(each["logprob"] for each in scored) or None)

    def may_continue(self, fields: Json) -> bool:
        return not is_constrained(fields)  # its format would wait for new thinking

    def with_effort(self, fields: Json, effort: str) -> Json:
        """It refuses one for a model that does not think."""
        return super().with_effort(fields, effort) if self.parses else fields

    def switched(self, fields: Json, on: bool) -> Json:
        if on and fields.get("reasoning_effort") not in (None, "none"):
            return fields
        return self.with_effort(fields, "medium" if on else "none")

    def prefilled(self, fields: Json, form: Form, thought: str, content: str | None) -> Json:
        # Empty content would leave its parser in the thinking.
        content = " " if form == "field" and content == "" else content
        return {**fields, "messages": super().prefilled(fields, form, thought, content)["messages"]}
