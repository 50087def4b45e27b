"""Doubles of three inference servers on loopback, written from their sources, and real ones."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import numpy as np
import safetensors.numpy

from support import tiny
from upturn.engines.protocol import Request, Sampling, stream


class Double(ThreadingHTTPServer):
    """Speaks one server's wire format in front of any engine. Attributes switch faults on."""

    request_queue_size = 256

    def __init__(self, kind, engine, incremental=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.kind, self.engine, self.incremental = kind, engine, incremental
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.api_key = None
        self.encode = tiny.encode
        self.context = 512
        self.omit_ids = False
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
            "/v1/models": {"data": [listing]},
            "/props": {"default_generation_settings": {"n_ctx": server.context}, "total_slots": 4},
            "/server_info": {"model_path": "tiny", "dtype": "float32"},
        }
        self.reply(pages[self.path.partition("?")[0]])

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.reply({"tokens": server.encode(body.get("prompt") or body["content"])})
        with server.lock:
            if server.die_after is not None and len(server.bodies) >= server.die_after:
                return
            server.bodies.append(body)
            if server.statuses:
                return self.reply({"error": self.headers["Authorization"]}, server.statuses.pop(0))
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
            logprobs.extend([value, 0, None] for value in chunk.logprobs or ())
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
        chunks = list(self.chunks(body["prompt"], body["n_predict"], body, body["seed"], []))
        ids = [] if self.server.omit_ids else [t for chunk in chunks for t in chunk.token_ids]
        stop_type = "eos" if chunks[-1].finish_reason == "stop" else "limit"
        scored = [
            {"id": token, "logprob": logprob}
            for chunk in chunks
            for token, logprob in zip(chunk.token_ids, chunk.logprobs or (), strict=False)
        ]
        reply = {"content": "some text", "tokens": ids, "stop_type": stop_type}
        self.reply({**reply, "completion_probabilities": scored * body.get("n_probs", 0)})


@contextmanager
def real_server(command, log, seconds=300):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(arguments, stdout=output, stderr=output) as child,
    ):
        try:
            for _ in range(5 * seconds):
                assert child.poll() is None, log.read_text()[-3000:]
                with suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health").is_success:
                        break
                time.sleep(0.2)
            yield url
        finally:
            child.terminate()


def write_gguf(folder, target):
    """A Llama checkpoint with the tiny tokenizer, as llama.cpp reads it."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    pieces = tiny.TOKENIZER.convert_ids_to_tokens(list(range(config["vocab_size"])))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(pieces)
    kinds = gguf.TokenType
    # A random model writes invalid UTF-8, on which builds before llama.cpp's pull request 29161
    # answer 500. An unused token can still be sampled, but adds no text.
    ordinary = [
        kinds.NORMAL if tiny.decode([i]).isascii() else kinds.UNUSED for i in range(len(pieces))
    ]
    writer.add_token_types(
        [kinds.CONTROL if "<|" in piece else ordinary[i] for i, piece in enumerate(pieces)]
    )
    writer.add_token_merges([" ".join(pair) for pair in tiny.MERGES])
    writer.add_eos_token_id(tiny.EOS)
    writer.add_bos_token_id(tiny.EOS)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves the rotary halves
            halves = weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1])
            weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
