"""A server that answers as vLLM does, and costs next to nothing: python mock_upstream.py PORT

A question "NAME TOKENS SECONDS" gets so many tokens, so far apart. Nine in ten are thinking, each
names its question and its place, and no probe is ever sure.
"""

import asyncio
import json
import sys

from aiohttp import web

CHUNK = (
    'data: {"id":"chatcmpl-1","object":"chat.completion.chunk","created":1,"model":"mock","choices"'
    ':[{"index":0,"delta":{"%s":"%s"},"logprobs":null,"finish_reason":%s}],"usage":'
    '{"prompt_tokens":9,"total_tokens":%d,"completion_tokens":%d}}\n\n'
)


def words(name, tokens):
    return [f" {name}.{place}" + "\n\n" * (place % 40 == 39) for place in range(tokens)]


async def models(_):
    listing = {"id": "mock", "owned_by": "vllm", "max_model_len": 131072}
    return web.json_response({"data": [listing]})


async def tokenize(request):
    body = await request.json()
    text = body.get("prompt")
    if text is None:
        last = body["messages"][-1]
        text = "assistant\n" + last["content"] * (last["role"] == "assistant")
    return web.json_response({"tokens": list(text.replace("</think>", "\1").encode())})


async def probe(_):
    scored = {"tokens": ["{", "1", "}", "Wait"], "token_logprobs": [-1] * 4}
    return web.json_response(
        {"choices": [{"text": "{1}", "token_ids": [2] * 4, "logprobs": scored}]}
    )


async def chat(request):
    name, tokens, seconds = (await request.json())["messages"][0]["content"].split()
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    for count, word in enumerate(words(name, tokens := int(tokens)), 1):
        field = "reasoning" if count <= 0.9 * tokens else "content"
        ending = '"stop"' if count == tokens else "null"
        await reply.write(
            (CHUNK % (field, json.dumps(word)[1:-1], ending, count + 9, count)).encode()
        )
        await asyncio.sleep(float(seconds))
    await reply.write(b"data: [DONE]\n\n")
    return reply


if __name__ == "__main__":
    app = web.Application()
    routes = {"/tokenize": tokenize, "/v1/completions": probe, "/v1/chat/completions": chat}
    app.add_routes([web.get("/v1/models", models), *map(web.post, routes, routes.values())])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=4096, print=None)
