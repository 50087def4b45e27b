"""OpenAI's chat completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from aiohttp import web

from upturn.core.files import Json
from upturn.server.apis.reply import Reply
from upturn.server.completion import Finished
from upturn.server.errors import ApiError

DONE = b"data: [DONE]\n\n"
_SAID_ONCE = ("role", "id", "type", "index")


class ChatReply(Reply):
    route = "/v1/chat/completions"

    def __init__(self, request: web.Request, asked: Json) -> None:
        super().__init__(request, asked)
        self._begun: set[int] = set()
        self._choices: dict[int, Json] = defaultdict(dict)
        self._beside: Json = {}

    def _add(self, chunk: Json, choice: Json) -> None:
        if not self.streams:
            _merge(self._choices[choice["index"]], choice)
            self._beside |= chunk
            return
        if choice["index"] not in self._begun:
            self._begun.add(choice["index"])
            choice["delta"].setdefault("role", "assistant")
        chunk["id"] = self.head.get("id")
        self.send(chunk)

    def _end(self, finished: Sequence[Finished], usage: Json, summaries: Sequence[Json]) -> Json:
        endings = [
            {**done.ending, "index": index, "upturn": summary}
            for index, (done, summary) in enumerate(zip(finished, summaries, strict=True))
        ]
        if not self.streams:
            choices = [self._whole(*each) for each in zip(finished, endings, strict=True)]
            ours = {"object": "chat.completion", "choices": choices, "upturn": summaries[0]}
            return {**self._beside, **self.head, **finished[0].last, "usage": usage, **ours}
        chunks = [
            {"choices": [{**each, "delta": {}}], "upturn": each["upturn"]} for each in endings
        ]
        if (self.asked.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        chunks[-1] |= finished[0].last
        for chunk in chunks:
            self.send(self.head | chunk)
        self._unsent.append(DONE)
        return {}

    def _whole(self, done: Finished, ending: Json) -> Json:
        choice = _joined(self._choices[ending["index"]])
        message = {"role": "assistant", **choice.pop("delta", {})}
        message["content"] = message.get("content") or done.empty_content
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
        return {**ending, **choice, "message": message, "finish_reason": ending["finish_reason"]}

    def _fail(self, error: ApiError) -> None:
        self.send(self.error_body(error))
        self._unsent.append(DONE)


class _Text(list[str]):
    """To add to a string each time would take quadratic time."""


def _merge(whole: Json, part: Json) -> None:
    for name, value in part.items():
        known = whole.get(name)
        if isinstance(value, str) and name not in _SAID_ONCE:
            whole[name] = known = known if isinstance(known, _Text) else _Text()
            known.append(value)
        elif isinstance(value, dict):
            whole[name] = known = known or {}
            _merge(known, value)
        elif isinstance(value, list):
            whole[name] = known = known or []
            _extend(known, value, by_index=name == "tool_calls")
        elif not known:
            whole[name] = value


def _extend(items: list[Any], more: list[Any], by_index: bool) -> None:
    for item in more:
        if not by_index:
            items.append(item)
        elif begun := next(
            (each for each in items if each.get("index") == item.get("index")), None
        ):
            _merge(begun, item)
        else:
            items.append(begun := {})
            _merge(begun, item)


def _joined(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, dict):
        return {name: _joined(each) for name, each in value.items()}
    return list(map(_joined, value)) if isinstance(value, list) else value
