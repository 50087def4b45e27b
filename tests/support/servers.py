"""Doubles of three inference servers on loopback, written from their sources, and real ones."""

import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import tiny
from upturn.engines.protocol import Request, Sampling, stream
from upturn.lab.bench.serving import comes_up, free_port


class Double(ThreadingHTTPServer):
    """Speaks one server's wire format in front of any engine. Attributes switch faults on."""

    request_queue_size = 256

    def __init__(self, kind, engine, incremental=False, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.kind, self.engine, self.incremental = kind, engine, incremental
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.api_key = None
        self.encode = tiny.encode
        self.context = 512
        self.omit_ids = False
        self.splits_characters = False  # as llama.cpp does, unless the bytes are "unused" tokens
        self.listing = {}  # further fields of the model's
        self.other_models = []
        self.passed = []  # requests to routes that no engine uses
        self.stream_errors = []  # events to end the next streams with
        self.statuses = []  # to answer the next generations with
        self.break_after_events = None  # once
        self.die_after = None  # generations
        self.delay = 0
        self.bodies = []
        self.active = self.most_active = 0
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.engine.close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_GET(self):
        server = self.server
        if server.api_key and self.headers["Authorization"] != f"Bearer {server.api_key}":
            return self.reply({"error": "Unauthorized"}, 401)
        listing = {"id": "tiny", "owned_by": server.kind, "max_model_len": server.context}
        pages = {
            "/v1/models": {"data": [listing | server.listing, *server.other_models]},
            "/props": {"default_generation_settings": {"n_ctx": server.context}, "total_slots": 4},
            "/server_info": {
                "model_path": "tiny",
                "dtype": "float32",
                "max_req_len": server.context - 12,
            },
        }
        page = pages.get(self.path.partition("?")[0])
        self.reply(page) if page else self.passed_on(b"")

    def do_POST(self):
        self.posted(self.rfile.read(int(self.headers["Content-Length"])))

    def posted(self, raw):
        server = self.server
        if self.path.startswith("/v1/") and self.path != "/v1/completions":
            return self.passed_on(raw)
        body = json.loads(raw)
        if self.path == "/tokenize" and "messages" in body:
            return self.reply({"error": "This double has no chat template"}, 400)
        if self.path == "/tokenize":
            return self.reply({"tokens": server.encode(body.get("prompt") or body["content"])})
        with server.lock:
            if server.die_after is not None and len(server.bodies) >= server.die_after:
                return
            server.bodies.append(body)
            if server.statuses:
                said = f"Not now, {self.headers['Authorization']}"
                return self.reply({"error": {"message": said}}, server.statuses.pop(0))
            if body.get("n", 1) > 1:
                return self.reply({"error": "Only one completion choice is allowed"}, 400)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(server.delay)
        with server.lock:
            server.active -= 1
        route = {"/v1/completions": self.vllm, "/generate": self.sglang, "/completion": self.llama}
        with suppress(ConnectionError):
            route[self.path](body)

    def chunks(self, prompt, max_tokens, fields, seed, stop_ids):
        sampling = Sampling(fields["temperature"], max(fields["top_k"], 0), fields["top_p"])
        stop_ids = (*stop_ids, *([] if fields["ignore_eos"] else [tiny.EOS]))
        request = Request(tuple(prompt), max_tokens, [0], sampling, seed, stop_ids)
        return (chunk for _, chunk in stream(self.server.engine, [request]))

    def send_events(self, events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        if self.server.stream_errors:
            events = [self.server.stream_errors.pop(0)]
        for count, event in enumerate(events):
            if count == self.server.break_after_events:
                self.server.break_after_events = None
                return
            self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")

    def vllm(self, body):
        arguments = body["prompt"], body["max_tokens"], body, body["seed"], body["stop_token_ids"]
        self.send_events(
            {
                "choices": [
                    {
                        "text": "some\u2028text",
                        "token_ids": None if self.server.omit_ids else chunk.token_ids,
                        "logprobs": {"token_logprobs": chunk.logprobs},
                        "finish_reason": chunk.finish_reason,
                    }
                ]
            }
            for chunk in self.chunks(*arguments)
        )

    def sglang(self, body):
        fields, ids, logprobs = body["sampling_params"], [], []

        def event(chunk):
            start = len(ids) if self.server.incremental else 0
            ids.extend(chunk.token_ids)
            shift = fields["temperature"] or 1  # its own come after the temperature
            logprobs.extend([value / shift, 0, None] for value in chunk.logprobs or ())
            meta = {
                "completion_tokens": len(ids),
                "output_token_logprobs": logprobs[start:],
                "finish_reason": chunk.finish_reason and {"type": chunk.finish_reason},
            }
            tokens = {} if self.server.omit_ids else {"output_ids": ids[start:]}
            return {"text": "some text", "meta_info": meta, **tokens}

        limit, seed, stops = (
            fields[k] for k in ("max_new_tokens", "sampling_seed", "stop_token_ids")
        )
        self.send_events(map(event, self.chunks(body["input_ids"], limit, fields, seed, stops)))

    def llama(self, body):
        chunks = self.chunks(body["prompt"], body["n_predict"], body, body["seed"], [])
        scored = (
            {"id": token, "logprob": chunk.logprobs and chunk.logprobs[index]}
            for chunk in chunks
            for index, token in enumerate(chunk.token_ids)
        )

        def reply(tokens, count, **more):
            ids = [each["id"] for each in tokens]
            return {
                "content": tiny.decode([token for token in ids if token != tiny.EOS]),
                "tokens": [] if self.server.omit_ids else ids,
                "tokens_predicted": count,
                "completion_probabilities": [t for t in tokens if t["logprob"] is not None],
                **more,
            }

        def ending(tokens):
            return "eos" if tokens[-1]["id"] == tiny.EOS and not body["ignore_eos"] else "limit"

        def events():
            """Of the tokens of one character, only the last is named."""
            tokens, sent = [], 0
            for token in scored:
                tokens.append(token)
                text = reply(tokens[sent:], 0)["content"]
                if not (self.server.splits_characters and text.endswith("\ufffd")):
                    sent = len(tokens)
                    content = text if self.server.splits_characters or text.isascii() else ""
                    yield reply([token], sent) | {"content": content}
            yield reply([], len(tokens), stop_type=ending(tokens))

        if body["stream"]:
            return self.send_events(events())
        tokens = list(scored)
        self.reply(reply(tokens, len(tokens), stop_type=ending(tokens)))

    def passed_on(self, raw):
        self.server.passed.append((self.command, self.path, dict(self.headers), raw))
        if b'"stream": true' in raw:
            return self.send_events({"part": number} for number in range(3))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        self.reply({"from": "upstream", "usage": {"completion_tokens": 7}}, status)


@contextmanager
def running(command, **options):
    """A program that does not end when asked is killed."""
    with subprocess.Popen(command, **options) as child:
        try:
            yield child
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(30)
            child.kill()


@contextmanager
def real_server(command, log):
    port = free_port()
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output, running(arguments, stdout=output, stderr=output) as child:
        assert comes_up(child, port), log.read_text()[-3000:]
        yield f"http://127.0.0.1:{port}"


@contextmanager
def real_ollama(gguf, folder, template=None):
    """It serves the file as `small`. Its log shows under a test that fails."""
    port = free_port()
    host = f"127.0.0.1:{port}"
    env = {**os.environ, "OLLAMA_HOST": host, "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    own = f'TEMPLATE """{template}"""\n' * bool(template)
    (folder / "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_thread 1\n{own}")
    with running(["ollama", "serve"], env=env) as child:
        assert comes_up(child, port, "/api/version")
        create = ["ollama", "create", "small"]
        subprocess.run(create, env=env, cwd=folder, check=True, capture_output=True)
        yield f"http://{host}"
