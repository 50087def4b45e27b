"""SGLang's server. It tokenizes and counts as vLLM does, but takes token IDs in a chat request."""

from upturn.answers.probing import THINKS_ON
from upturn.core.files import Json
from upturn.server.asked import has_images, is_constrained
from upturn.server.relay.model import Completed, Form
from upturn.server.relay.vllm import NEUTRAL, Vllm


class Sglang(Vllm):
    kind = "SGLang"

    async def describe(self) -> None:
        info = await self.ask("/server_info")
        self.origin = info.get("model_path") or self.origin
        self.context = min(filter(None, (self.context, info.get("max_req_len"))), default=None)
        self.parses = bool(info.get("reasoning_parser"))
        self.has_own_budget = bool(info.get("enable_strict_thinking"))

    async def find_form(self, fields: Json, prompt: str, content: str | None) -> Form | None:
        """It puts a message that is continued straight after the prompt, past the template."""
        return None if content is None else "bare" if self.opens else "inline"

    async def complete(self, fields: Json, prompt: str, tokens: int) -> Completed:
        sampling: Json = {"max_new_tokens": tokens, "temperature": 0, "skip_special_tokens": False}
        sampling |= {"stop": [THINKS_ON], "stop_token_ids": await self.closing_ids()}
        body: Json = {"input_ids": list(map(ord, prompt)), "sampling_params": sampling | NEUTRAL}
        body |= {"return_logprob": True, "return_text_in_logprobs": True}
        named = fields["model"].removeprefix(self.name).removeprefix(":")
        is_adapter = fields["model"].startswith(f"{self.name}:")
        adapter = named if is_adapter else self.name if self.listing.get("parent") else None
        if adapter := adapter or fields.get("lora_path"):
            body["lora_path"] = adapter
        reply = await self.ask("/generate", body)
        scored = reply["meta_info"].get("output_token_logprobs") or []
        texts = [text for _, _, text in scored if text is not None] or [reply["text"]]
        return await self.completed(reply["output_ids"], texts, [each[0] for each in scored])

    def may_continue(self, fields: Json) -> bool:
        """While thinking counts as on, a grammar waits for an end marker that is newly written."""
        return not is_constrained(fields) or bool(self.switch and not has_images(fields))

    def with_own_budget(self, fields: Json, tokens: int) -> Json:
        given = fields.get("custom_params") or {}
        return {**fields, "custom_params": {"thinking_budget": tokens, **given}}

    async def continued(self, fields: Json, thought: str, content: str | None) -> Json:
        request = await super().continued(fields, thought, content)
        if has_images(fields):  # token IDs would leave them out
            return request
        written = await self.spell(request["messages"][-1]["content"])
        ids = list(map(ord, await self.render(fields) + written))
        # With no template, the switch only starts its grammar and parser at the reply.
        return {**self.switched(request, False), "input_ids": ids}
