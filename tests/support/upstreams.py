"""Doubles of four servers' chat routes, after their sources, in front of the scripted `Thinker`."""

import json
import threading
import time
from contextlib import suppress

import jinja2

from support import thinker
from support.servers import Double, Handler
from support.thinker import Thinker, decode, encode
from upturn.engines.protocol import Request

KINDS = ("llamacpp", "vllm", "sglang", "ollama")
CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
CLOSING = encode("</think>")[0]

_TURNS = (
    "{{ reasoning_effort }}{% if tools %}Tools.{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}LAST"
    "{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
)
_SWITCH = "{% if enable_thinking is false %}" + thinker.SKIPPED + "{% endif %}"
_FIELD = "<think>\n{{ (m.reasoning or '').strip() }}\n</think>\n\n{{ m.content }}"
# How each treats the thinking of a last message: as Qwen3, SmolLM3, QwQ and gpt-oss do.
TEMPLATES = {
    name: jinja2.Template(
        _TURNS.replace("LAST", last).replace("OPENING", opening), keep_trailing_newline=True
    )
    for name, (last, opening) in {
        "field": (_FIELD, _SWITCH),
        "inline": ("{{ m.content }}", _SWITCH),
        "opens": ("{{ m.content }}", "<think>\n"),
        "drops": ("{{ m.content.split('</think>')[-1].split('<think>')[0] }}", _SWITCH),
    }.items()
}


class Upstream(Double):
    def __init__(self, kind, model=None, template="field", parser=True):
        super().__init__(kind, model or Thinker(), handler=ChatHandler)
        self.template, self.parser = template, parser
        self.context, self.slots, self.encode = 65536, 4, encode
        self.chats, self.probes = [], []  # each request's body; a chat has its `prompt` too
        self.written = 0
        self.seconds_a_token = 0
        self.holds = lambda body, tokens: False  # while it is true, that stream waits
        self.left = threading.Semaphore(0)
        self.faults = {}  # by a chat's number: a status, or a chunk to send after a few tokens
        self.fails_probes = False


class Refused(Exception):
    pass


class ChatHandler(Handler):
    def do_GET(self):
        server, kind = self.server, self.server.kind
        name = "tiny:latest" if kind == "ollama" else "tiny"
        listing = {"id": name, "owned_by": "library" if kind == "ollama" else kind}
        listing |= {"max_model_len": server.context} if kind in ("vllm", "sglang") else {}
        settings = {"n_ctx": server.context}
        pages = {
            "llamacpp": {
                "/props": {"default_generation_settings": settings, "total_slots": server.slots}
            },
            "sglang": {"/server_info": {"reasoning_parser": "qwen3" if server.parser else None}},
            "ollama": {
                "/api/version": {"version": "0.24.0"},
                "/api/ps": {"models": [{"name": name, "context_length": server.context}]},
            },
        }.get(kind, {})
        pages["/v1/models"] = {"data": [listing | server.listing, *server.other_models]}
        if page := pages.get(self.path.partition("?")[0]):
            return self.reply(page)
        self.passed_on(b"") if self.path.startswith("/v1/") else self.reply({}, 404)

    def posted(self, raw):
        routes = {
            "llamacpp": {
                "/apply-template": self.apply_template,
                "/completion": self.llama_probe,
                "/tokenize": self.tokenize,
            },
            "vllm": {"/tokenize": self.tokenize, "/v1/completions": self.vllm_probe},
            "sglang": {"/tokenize": self.tokenize, "/generate": self.sglang_probe},
            "ollama": {"/api/show": self.show, "/api/generate": self.ollama_probe},
        }.get(self.server.kind, {})
        route = self.chat if self.path == "/v1/chat/completions" else routes.get(self.path)
        body = None
        with suppress(ValueError):
            body = json.loads(raw)
        is_token_request = body and body.get("stream") and route != self.chat
        if (
            not (route and body)
            or is_token_request
            or (route == self.chat and not body.get("messages"))
        ):
            return super().posted(raw)
        try:
            route(body)
        except Refused as refusal:
            self.reply({"error": {"message": refusal.args[1], "code": "refused"}}, refusal.args[0])
        except ConnectionError:
            self.server.left.release()

    def render(self, body):
        server, messages = self.server, body["messages"]
        options = {"tools": body.get("tools"), **(body.get("chat_template_kwargs") or {})}
        if effort := body.get("reasoning_effort"):
            options |= {"enable_thinking": False} if effort == "none" else {}
            options |= {} if server.kind in ("llamacpp", "ollama") else {"reasoning_effort": effort}
        template, last = TEMPLATES[server.template], messages[-1]
        if "input_ids" in body:
            return decode(body["input_ids"])
        if last["role"] != "assistant":
            return template.render(messages=messages, add_generation_prompt=True, **options)
        before = template.render(messages=messages[:-1], add_generation_prompt=True, **options)
        if server.kind == "sglang":
            return before + last["content"]
        if server.kind == "llamacpp":
            begun = before.removesuffix("<think>\n").removesuffix(thinker.SKIPPED) + "<think>"
            is_open = body["continue_final_message"] == "reasoning_content"
            thought = last.get("reasoning_content", "")
            return begun + thought + ("" if is_open else "</think>" + last["content"])
        whole = template.render(messages=messages, **options)
        is_continued = body.get("continue_final_message") or server.kind == "ollama"
        return whole.removesuffix("<|im_end|>\n") if is_continued else whole

    def apply_template(self, body):
        self.reply({"prompt": self.render(body)})

    def tokenize(self, body):
        text = self.render(body) if "messages" in body else body.get("prompt") or body["content"]
        self.reply({"tokens": self.server.encode(text)})

    def show(self, _):
        self.reply({"capabilities": ["completion"] + ["thinking"] * self.server.parser})

    def continuation(self, prompt_ids, seed=0):
        """The model's next tokens, and the log-probability of each."""
        return self.server.engine.reply(Request(tuple(prompt_ids), 1, seed=seed), 0)

    def probed(self, body, prompt_ids, limit):
        if limit > 1:
            self.server.probes.append({**body, "beside": self.server.active})
            if self.server.fails_probes:
                raise Refused(500, "No probes today.")
        ids, logprob = self.continuation(prompt_ids)
        ids = list(ids[:limit])
        ids = ids[: ids.index(CLOSING) + 1] if CLOSING in ids else ids
        return ids, logprob if self.server.engine.logprobs else None

    def llama_probe(self, body):
        ids, logprob = self.probed(body, encode(body["prompt"]), body["n_predict"])
        # A control token has no text.
        scored = [{"id": t, "token": decode([t]) * (t != CLOSING), "logprob": logprob} for t in ids]
        self.reply(
            {"tokens_predicted": len(ids), "completion_probabilities": scored * bool(logprob)}
        )

    def vllm_probe(self, body):
        ids, logprob = self.probed(body, body["prompt"], body["max_tokens"])
        scored = {"tokens": [decode([t]) for t in ids], "token_logprobs": [logprob] * len(ids)}
        self.reply(
            {"choices": [{"text": decode(ids), "token_ids": ids, "logprobs": logprob and scored}]}
        )

    def sglang_probe(self, body):
        ids, logprob = self.probed(
            body, body["input_ids"], body["sampling_params"]["max_new_tokens"]
        )
        scored = [[logprob, t, decode([t])] for t in ids] * bool(logprob)
        self.reply(
            {"text": decode(ids), "output_ids": ids, "meta_info": {"output_token_logprobs": scored}}
        )

    def ollama_probe(self, body):
        if "prompt" not in body:
            return self.reply({"done": True})
        assert body["raw"] and body["think"] is False and "shift" not in body
        ids, logprob = self.probed(body, encode(body["prompt"]), body["options"]["num_predict"])
        scored = [{"token": decode([t]), "logprob": logprob} for t in ids] * bool(logprob)
        self.reply({"eval_count": len(ids), "logprobs": scored})

    def chat(self, body):
        server, kind = self.server, self.server.kind
        names = {"tiny", "tiny:latest", *(each["id"] for each in server.other_models)}
        if kind in ("vllm", "ollama") and body["model"] not in names:
            raise Refused(404, "No such model.")
        prompt = self.render(body)
        if body.get("_debug_render_only"):
            return self.reply({"_debug_info": {"rendered_template": prompt}})
        with server.lock:
            fault = server.faults.get(len(server.chats))
            server.chats.append({**body, "prompt": prompt, "key": self.headers["Authorization"]})
        if isinstance(fault, int):
            raise Refused(fault, f"Not now, {self.headers['Authorization']}")
        if kind == "llamacpp" and all(map(body.get, ("logprobs", "tools", "stream"))):
            raise Refused(400, "logprobs is not supported with tools + stream")
        limit = body.get("max_tokens") or (kind != "ollama" and body.get("max_completion_tokens"))
        room = server.context - len(encode(prompt))
        if room < (limit if limit and kind in ("vllm", "sglang") else 1):
            raise Refused(400, "The prompt and its limit exceed the context.")
        chunks = self.written(body, prompt, min(limit or room, room))
        self.stream(chunks, fault) if body.get("stream") else self.reply(whole(chunks, kind))

    def deltas(self, body, prompt):
        """One for each token. A marker's is empty."""
        server, kind = self.server, self.server.kind
        turn = prompt.rpartition(thinker.OPENING)[2]
        in_thinking, is_closed = "<think>" in turn and "</think>" not in turn, "</think>" in turn
        ids, _ = self.continuation(encode(prompt), body.get("seed") or 0)
        is_prefilled = body["messages"][-1]["role"] == "assistant"
        is_off = (body.get("chat_template_kwargs") or {}).get("enable_thinking") is False
        # Their grammars wait for an end marker that is newly written.
        is_loose = is_prefilled and (kind == "ollama" or (kind == "sglang" and not is_off))
        is_bound = body.get("tools") or (body.get("response_format") and not is_loose)
        if is_bound and (is_closed or CLOSING in ids):
            ids = () if is_closed else ids[: ids.index(CLOSING) + 1]
        name = "reasoning" if kind in ("vllm", "ollama") else "reasoning_content"
        # Ollama's parser is past the thinking as soon as a message has content.
        parses = server.parser and not (kind == "ollama" and is_prefilled)
        is_gap = False
        for token in ids:
            text = decode([token])
            if parses and text in ("<think>", "</think>") and not is_closed:
                in_thinking, is_closed, is_gap = text == "<think>", text == "</think>", True
                yield {}
            elif is_gap and not text.strip():
                yield {}
            else:
                is_gap = False
                yield {name if parses and in_thinking else "content": text}
        if body.get("tools") and (is_closed or CLOSING in ids):
            named = {"id": "call_1", "type": "function", "function": {"name": CALL["name"]}}
            yield {"tool_calls": [{"index": 0, **named}]}
            for part in CALL["arguments"]:
                yield {"tool_calls": [{"index": 0, "function": {"arguments": part}}]}
        elif is_bound and (is_closed or CLOSING in ids):
            yield from ({"content": part} for part in '{"total": 42}')

    def written(self, body, prompt, limit):
        server, kind, options = self.server, self.server.kind, body.get("stream_options") or {}
        size, count, reason = len(encode(prompt)), 0, "stop"
        head = {"id": f"chatcmpl-{len(server.chats)}", "created": 1, "model": body["model"]}
        head |= {"object": "chat.completion.chunk", "system_fingerprint": "double"}

        def usage():
            return {"prompt_tokens": size, "completion_tokens": count, "total_tokens": size + count}

        def chunk(delta, reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            beside = {"usage": usage()} if options.get("continuous_usage_stats") else {}
            if kind == "llamacpp" and body.get("timings_per_token"):
                beside = {"timings": {"cache_n": 3, "prompt_n": size - 3, "predicted_n": count}}
            return {**head, "choices": [choice], **beside}

        yield chunk({"role": "assistant", "content": None if kind == "llamacpp" else ""})
        stops, said = body.get("stop") or [], ""
        for delta in self.deltas(body, prompt):
            if count == limit:
                reason = "length"
                break
            while server.holds(body, count):
                self.wfile.write(b": waiting\n\n")
                time.sleep(0.01)
            count += 1
            server.written += 1
            said = (said + "".join(v for v in delta.values() if isinstance(v, str)))[-64:]
            if any(stop in said for stop in stops):
                break
            reason = "tool_calls" if "tool_calls" in delta else reason
            if delta:
                yield chunk(delta)
            if server.seconds_a_token:
                time.sleep(server.seconds_a_token)
        yield chunk({}, reason)
        if options.get("include_usage") or not body.get("stream"):
            cached = {"prompt_tokens_details": {"cached_tokens": 3}} if kind != "ollama" else {}
            yield {**head, "choices": [], "usage": usage() | cached}

    def stream(self, chunks, fault):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with self.server.lock:
            self.server.active += 1
        try:
            for number, chunk in enumerate(chunks):
                if fault is not None and number == 3:
                    return self.wfile.write(f"data: {json.dumps(fault)}\n\n".encode() * bool(fault))
                self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")
        finally:
            with self.server.lock:
                self.server.active -= 1


def whole(chunks, kind):
    *middle, ending, last = chunks
    message = {"role": "assistant", "content": ""}
    for delta in (chunk["choices"][0]["delta"] for chunk in middle[1:]):
        if "tool_calls" in delta:
            message["tool_calls"] = [{"id": "call_1", "type": "function", "function": CALL}]
        else:
            message |= {name: message.get(name, "") + text for name, text in delta.items()}
    message["content"] = message["content"] or ("" if kind in ("llamacpp", "ollama") else None)
    reason = ending["choices"][0]["finish_reason"]
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return {**last, "object": "chat.completion", "choices": [choice]}
