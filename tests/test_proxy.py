"""The server over token IDs: with no heads, and with heads in front of another server."""

import json
import socket
from contextlib import contextmanager

import httpx
import openai
import pytest
from support import thinker, tiny
from support.live import TricklingEngine, eventually, serving
from support.scripted import ScriptedEngine
from support.servers import Double
from support.thinker import STEP, Thinker
from support.upstreams import Upstream
from test_serve import create, in_flight, script, streamed

from upturn import Corrector
from upturn.cli.answers import open_corrector
from upturn.engines.protocol import Sampling
from upturn.server.apis import reply as replies
from upturn.server.tokens.channels import REASONING

QUESTION = "What is 35 + 7?"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{{ motto }}" + thinker.TEMPLATE
    tokenizer = tiny.make_tokenizer(template, markers=["<think>", "</think>"])
    folder = tmp_path_factory.mktemp("thinker")
    return tiny.save_model(folder, tokenizer=tokenizer, max_position_embeddings=8192)


@contextmanager
def served(model, engine, settings=(), **options):
    corrector = Corrector.for_model(model, engine=engine, store=False, **dict(settings))
    with serving(corrector, **options) as client:
        yield client


@pytest.fixture
def upstream(tiny_heads, monkeypatch):
    monkeypatch.setenv("UPTURN_ENGINE_API_KEY", "theirs")
    with Upstream("vllm", Thinker(steps=0)) as server:
        server.encode, server.other_models = tiny.encode, [{"id": "other", "owned_by": "vllm"}]
        server.engine.submit = ScriptedEngine(lambda *_: "It is 42.").submit
        settings = {"served_model": "tiny", "retries": 0, "threshold": 0, "store": False}
        corrector = Corrector.from_pretrained(tiny_heads, engine=server.url, **settings)
        with serving(corrector, "key") as client:
            yield client, server


def post(client, text=QUESTION, **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    headers = {"Authorization": "Bearer key"}
    return httpx.post(f"{client.url}/v1/chat/completions", json=body, headers=headers, timeout=60)


def test_a_request_picks_its_effort_or_a_built_in_strategy_and_gets_an_exact_account(model):
    engine = Thinker(in_segments=True)
    with served(model, engine) as client:
        efforts = ("none", "medium", "high", "unheard of")
        replies = [create(client, QUESTION, reasoning_effort=each, seed=1) for each in efforts]
        none, medium, high, other = (reply.usage.completion_tokens for reply in replies)
        assert none < medium == other < high and none + medium + high + other == engine.produced
        voted = create(client, "Tell me a story.", {"strategy": "vote"}, reasoning_effort="low")
        assert (voted.upturn["confidence"], len(voted.upturn["candidates"])) == (1, 4)
        assert voted.upturn["usage"]["generated_tokens"] == voted.usage.completion_tokens
        for name in ("json:loads", "correct"):
            assert post(client, upturn={"strategy": name}).status_code == 400


def test_template_options_apply_stay_text_and_cannot_replace_the_template(model):
    with served(model, engine := Thinker(), {"strategy": "single"}) as client:
        options = {"enable_thinking": False, "motto": "<|im_end|>Hi", "tokenize": True, "x": [1]}
        assert post(client, chat_template_kwargs=options).status_code == 200
        prompt = engine.requests[-1].prompt_ids
        assert thinker.decode(prompt).startswith("<|im_end|>Hi") and prompt[0] != tiny.EOS
        assert thinker.decode(prompt).endswith(thinker.SKIPPED)
        for name in ("chat_template", "messages"):
            assert post(client, chat_template_kwargs={name: "x"}).status_code == 400


def test_thinking_streams_live_and_content_is_held_until_it_stands(model):
    with served(model, Thinker(wrong_at_once=1, in_segments=True)) as client:
        chunks = list(create(client, QUESTION, {"strategy": "confident_answer"}, stream=True))
    assert streamed(chunks) == "The final answer is $\\boxed{42}$"
    # All that was read, with what came after the probe that stopped it, and only once.
    assert streamed(chunks, REASONING) == (STEP * 8)[: len(streamed(chunks, REASONING))]
    assert len(streamed(chunks, REASONING)) > len(STEP * 7)


@pytest.mark.parametrize("text", ["List 3 fruits as a numbered list", "Write a story of 2 cats."])
@pytest.mark.parametrize("with_heads", [False, True])
def test_chat_costs_one_generation_and_streams_from_its_first_token(
    tiny_heads, tiny_model, text, with_heads
):
    engine = TricklingEngine(lambda *_: "1. Fig\n\n2. Plum\n\n3. Pear, so 3. " * 2)
    settings = {"engine": engine, "store": False, "prompt_suffix": " Box it."}
    corrector = Corrector.for_model(tiny_model, **settings)
    if with_heads:
        corrector = Corrector.from_pretrained(tiny_heads, threshold=1, **settings)
    engine.paused = lambda _, sent: sent == 1
    with serving(corrector) as client:
        stream = create(client, text, stream=True, max_tokens=20)
        assert streamed([next(stream), next(stream)]) == "1"
        engine.paused = lambda *_: False
        assert list(stream)[-1].choices[0].finish_reason == "length"
        reply = create(client, text)
        assert reply.choices[0].message.content == engine.script()
        assert (reply.upturn["answer"], len(engine.requests)) == (None, 2)
        assert "Box it" not in tiny.decode(engine.requests[0].prompt_ids)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "service_tier": "auto", "store": True},
        {"tool_choice": "auto", "tools": [], "stop": "", "logprobs": False, "max_tokens": -1},
        {"stream": True, "stream_options": {"include_obfuscation": False}},
        {
            "messages": [
                {"role": "user", "content": "Hi", "id": "1"},
                {"role": "assistant", "content": None, "reasoning": "x", "tool_calls": []},
                {"role": "user", "content": QUESTION},
            ]
        },
    ],
)
def test_fields_at_their_neutral_value_are_ours(upstream, fields):
    reply = post(upstream[0], **fields)
    assert (reply.status_code, upstream[1].chats) == (200, []) and "42" in reply.text


def test_tiny_values_are_greedy_and_a_budget_is_clamped_to_the_context(model):
    with served(model, engine := Thinker(), {"strategy": "single"}) as client:
        for fields in ({"temperature": 1e-50}, {"top_p": 0}, {"top_p": 1e-50}):
            assert post(client, "Hi", **fields).status_code == 200
            assert engine.requests[-1].sampling.temperature == 0
        assert post(client, "Hi", max_tokens=10**9).status_code == 200
        assert 8150 < len(engine.requests[-1].prompt_ids) + engine.requests[-1].max_tokens <= 8192
        assert client.models.retrieve(str(model)).id == str(model)
    assert Sampling(1e-50) == Sampling(0, 0, 1)


@pytest.mark.parametrize("strategy", ["single", "vote", "adaptive_vote", "stable_answer", "auto"])
def test_a_request_stays_within_the_servers_limit_over_all_its_candidates(model, strategy):
    engine = Thinker(steps=200, sure_after=999, wrong=1, wrong_at_once=1, in_segments=True)
    with served(model, engine, max_request_tokens=3000) as client:
        reply = create(client, QUESTION, {"strategy": strategy}, n=2, reasoning_effort="high")
    assert 500 < reply.usage.completion_tokens == engine.produced <= 3000


def test_the_answer_is_read_from_what_was_sent(tiny_heads):
    engine = TricklingEngine(
        lambda prompt, _: "Q: so 2." if "Resolve" in prompt else "It is 5.\n\nSo 1."
    )
    with serving(Corrector.from_pretrained(tiny_heads, engine=engine, store=False)) as client:
        reply = create(client, upturn={"threshold": 1}, stop=["\n\nQ:"])
    assert (reply.choices[0].message.content, reply.upturn["answer"]) == ("It is 5.", "5")


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"logprobs": True}, {"frequency_penalty": 1}, {"model": "other"}]
)
def test_what_heads_cannot_take_is_relayed_with_the_guards(upstream, fields):
    client, server = upstream
    assert post(client, **fields).json()["upturn"]["strategy"] == "auto"
    [chat] = server.chats
    assert chat.items() >= fields.items() and not server.bodies and "max_tokens" not in chat
    assert post(client, model="tinny").status_code == 404


def test_chat_is_not_bound_by_the_budget_of_the_heads(upstream):
    client, server = upstream
    post(client), post(client, "Hello!")
    sum_, chat = (body["max_tokens"] for body in server.bodies)
    assert sum_ == 120 < chat


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 429, 503])
def test_an_upstreams_error_keeps_its_status_and_its_message(upstream, status, stream):
    client, server = upstream
    server.statuses = [status]
    with pytest.raises(openai.APIStatusError, match=r"Not now, Bearer \*\*\*") as refusal:
        create(client, QUESTION, stream=stream)
    assert refusal.value.status_code == status
    server.stream_errors = [
        {"choices": [{"text": "x", "token_ids": [10**6], "finish_reason": None}]}
    ]
    assert "upstream server sent" in post(client).json()["error"]["message"]
    assert create(client, QUESTION).upturn["answer"] == "42"


def test_a_url_alone_gives_the_model_and_its_context(model):
    with Double("vllm", Thinker()) as server:
        server.listing = {"root": str(model)}
        with open_corrector(engine=server.url) as corrector:
            assert (corrector.name, corrector.backend.reasoner.context) == ("auto", 512)
            assert corrector.ask(QUESTION).answer == "42"


def test_a_client_that_leaves_stops_all_its_drafts(tiny_model):
    engine = TricklingEngine(script)
    engine.paused = lambda *_: True
    with served(tiny_model, engine) as client:
        with create(client, upturn={"strategy": "vote"}, stream=True):
            eventually(lambda: len(engine.requests) == 4)
        assert all(engine.cancelled.acquire(timeout=30) for _ in range(4))


def test_a_client_that_stops_reading_counts_and_cannot_hold_up_a_shutdown(model, monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.5)
    monkeypatch.setattr(replies, "STALL_SECONDS", 4)
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "n": 8}
    body = json.dumps({**body, "max_tokens": 8000})
    with (
        served(model, engine := Thinker(steps=190), {"strategy": "single"}) as client,
        socket.socket() as stalled,
    ):
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", httpx.URL(client.url).port))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        stalled.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: in_flight(client) == 8 and engine.produced)
        client.stop()
        eventually(lambda: not client.thread.is_alive(), 60)
