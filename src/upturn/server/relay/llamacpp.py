"""llama.cpp's server."""

from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import urlencode

from upturn.answers.probing import THINKS_ON
from upturn.core.episode import CLOSING_LINE
from upturn.core.files import Json
from upturn.core.thinking import Markers, markers_in
from upturn.server.asked import has_tools
from upturn.server.relay.model import Completed, Form, ServedModel, with_options


class LlamaCpp(ServedModel):
    kind = "llama.cpp"
    watching: ClassVar[Json] = {"timings_per_token": True}
    empty_content = ""
    pauses = True

    async def describe(self) -> None:
        # In router mode, every route needs the model's name.
        properties = await self.ask(f"/props?{urlencode({'model': self.name})}")
        self.context = properties.get("default_generation_settings", {}).get("n_ctx")
        self.slots = properties.get("total_slots")
        self._template = properties.get("chat_template", "")
        self._closing_ids: list[int] = []

    async def find_markers(self, rendered: Sequence[str]) -> Markers | None:
        if markers := markers_in("".join(rendered) + self._template):
            asked = {"model": self.name, "content": markers.closing, "parse_special": True}
            self._closing_ids = (await self.ask("/tokenize", asked))["tokens"]
            self.has_own_budget = True
        return markers

    async def render(self, fields: Json) -> str:
        return str((await self.ask("/apply-template", {**fields, "stream": False}))["prompt"])

    async def complete(self, fields: Json, prompt: str, tokens: int) -> Completed:
        body: Json = {name: fields[name] for name in ("model", "lora", "id_slot") if name in fields}
        body |= {"prompt": prompt, "n_predict": tokens, "n_probs": 1, "return_tokens": True}
        body |= {"temperature": 0, "samplers": ["temperature"], "stop": [THINKS_ON]}
        reply = await self.ask("/completion", body)
        scored = reply.get("completion_probabilities") or []
        closing = self.thinking.markers.closing  # as a control token, it has no text
        pieces = [closing if [t["id"]] == self._closing_ids else t["token"] for t in scored]
        pieces += [""] * (reply.get("tokens_predicted", 0) - len(pieces))
        return Completed(pieces, tuple(each["logprob"] for each in scored) or None)

    def streams(self, fields: Json) -> bool:
        is_refused = fields.get("logprobs") and has_tools(fields) and not fields.get("stream")
        return super().streams(fields) and not is_refused

    def may_continue(self, fields: Json) -> bool:
        return not fields.get("grammar")  # it would not be advanced over the thinking

    def with_effort(self, fields: Json, effort: str) -> Json:
        """Older builds give a template only its own options."""
        fields = super().with_effort(fields, effort)
        return with_options(fields, {"reasoning_effort": fields["reasoning_effort"]})

    def with_own_budget(self, fields: Json, tokens: int) -> Json:
        budget = {"thinking_budget_tokens": tokens, "reasoning_budget_message": CLOSING_LINE}
        return {**budget, **fields}

    def prefilled(self, fields: Json, form: Form, thought: str, content: str | None) -> Json:
        part = "reasoning_content" if form == "field" and content is None else "content"
        return {**super().prefilled(fields, form, thought, content), "continue_final_message": part}
