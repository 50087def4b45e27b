"""vLLM's server, which shows a prompt only as token IDs."""

from collections.abc import Sequence
from typing import ClassVar

from upturn.answers.probing import THINKS_ON
from upturn.core.files import Json
from upturn.core.thinking import KNOWN_MARKERS, THINK, Markers
from upturn.server.relay.model import Completed, ServedModel

_RENDERED = (
    *("model", "messages", "tools", "chat_template_kwargs"),
    *("continue_final_message", "add_generation_prompt"),
)
NEUTRAL = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Vllm(ServedModel):
    kind = "vLLM"
    watching: ClassVar[Json] = {"stream_options": {"continuous_usage_stats": True}}

    async def describe(self) -> None:
        self.parses = False  # until it is seen to

    async def render(self, fields: Json) -> str:
        asked = {name: fields[name] for name in _RENDERED if name in fields}
        if effort := fields.get("reasoning_effort"):
            given = asked.get("chat_template_kwargs") or {}
            asked["chat_template_kwargs"] = {"reasoning_effort": effort, **given}
        return await self._tokenized(asked)

    async def spell(self, text: str) -> str:
        asked = {"model": self.name, "prompt": text, "add_special_tokens": False}
        return await self._tokenized(asked) if text else ""

    async def find_markers(self, rendered: Sequence[str]) -> Markers | None:
        """Those that its prompts hold, or else `<think>` if that is one token."""
        for markers in KNOWN_MARKERS:
            spelled = [await self.spell(each) for each in (markers.opening, markers.closing)]
            if any(marker in prompt for marker in spelled for prompt in rendered):
                return markers
        return THINK if len(await self.spell(THINK.closing)) == 1 else None

    async def complete(self, fields: Json, prompt: str, tokens: int) -> Completed:
        body: Json = {name: fields[name] for name in ("model", "cache_salt") if name in fields}
        body |= {"prompt": list(map(ord, prompt)), "max_tokens": tokens, "temperature": 0}
        body |= {"logprobs": 0, "return_token_ids": True, "skip_special_tokens": False, **NEUTRAL}
        body |= {"stop": [THINKS_ON], "stop_token_ids": await self.closing_ids()}
        [choice] = (await self.ask("/v1/completions", body))["choices"]
        scored = choice.get("logprobs") or {}
        ids, logprobs = choice.get("token_ids") or [], scored.get("token_logprobs") or ()
        return await self.completed(ids, scored.get("tokens") or [choice["text"]], logprobs)

    async def closing_ids(self) -> list[int]:
        """The marker's, if it is one token."""
        if "_closing" not in vars(self):
            self._closing = await self.spell(self.thinking.markers.closing)
        return [ord(self._closing)] if len(self._closing) == 1 else []

    async def completed(
        self, ids: Sequence[int], texts: Sequence[str], logprobs: Sequence[float]
    ) -> Completed:
        """Where there is one text for all the tokens, it counts as the last one's."""
        pieces = [""] * (len(logprobs) - len(texts)) + list(texts)
        closing = self.thinking.markers.closing
        if ids and ids[-1:] == await self.closing_ids() and closing not in pieces[-1]:
            pieces[-1] += closing
        return Completed(pieces, tuple(logprobs) or None)

    async def _tokenized(self, asked: Json) -> str:
        return "".join(map(chr, (await self.ask("/tokenize", asked))["tokens"]))
