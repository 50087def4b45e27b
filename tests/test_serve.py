"""A live server and the official client, over a scripted engine."""

import itertools
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from support.browser import ATTACK
from support.live import TricklingEngine, eventually, serving

from upturn import Corrector
from upturn.core.thinking import THINK, Thinking
from upturn.server.apis import reply as replies
from upturn.server.tokens.channels import CONTENT, REASONING, Channels

DRAFT, ENDING = "Kept €.\n\nDropped, so 1.", "New <|im_start|>ending: 2."
CORRECTED = "Kept €.\n\nNew ending: 2."


def script(prompt, rng):
    if "Resolve this" in prompt:
        return ENDING
    replies = {
        "Hello": "Hi!\n\nHow are you?",
        "Think": "<think>\nHmm.\n\nSo 1</think>It is 1.",
        "Echo": f"{re.findall('Echo [0-9]*', prompt)} {rng.random()}",
        "Steps": f"A {ATTACK}.\n\nB.\n\nC.\n\nIt is 1.",
    }
    return next((reply for word, reply in replies.items() if word in prompt), DRAFT)


@pytest.fixture
def engine():
    return TricklingEngine(script)


@pytest.fixture
def start(tiny_heads, engine):
    def start(settings=(), **options):
        settings = {"threshold": 1, "store": False, "short_answer": True, **dict(settings)}
        return serving(Corrector.from_pretrained(tiny_heads, engine=engine, **settings), **options)

    return start


@pytest.fixture
def client(start):
    with start() as client:
        yield client


def create(client, text="Why?", upturn=None, **fields):
    fields = {"messages": [{"role": "user", "content": text}], **fields}
    return client.chat.completions.create(model="upturn", extra_body={"upturn": upturn}, **fields)


def streamed(chunks, channel=CONTENT):
    return "".join(getattr(c.choices[0].delta, channel, None) or "" for c in chunks if c.choices)


def is_ending(prompt_ids):
    return "Resolve this" in tiny.decode(prompt_ids)


def test_a_reply_is_corrected_says_how_and_counts_the_dropped_tokens(client):
    reply = create(client)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (CORRECTED, "stop")
    assert (reply.upturn["action"], reply.upturn["cut"]) == (
        "turn",
        len(tiny.encode("Kept €.\n\n")),
    )
    assert 0 < reply.upturn["gate_score"] < 1
    assert reply.usage.completion_tokens == len(tiny.encode(DRAFT + ENDING)) + 2
    assert reply.model == client.models.list().data[0].id
    metrics = httpx.get(f"{client.url}/metrics").text
    assert 'upturn_corrections_total{action="turn"} 1.0' in metrics


@pytest.mark.parametrize(
    ("text", "options", "reason", "content"),
    [
        ("Why?", {"enabled": False}, "disabled", DRAFT),
        ("Why?", {"threshold": 0}, "gate_passed", DRAFT),
        ("Hello", {}, "no_answer", "Hi!\n\nHow are you?"),
    ],
)
def test_what_is_not_corrected_passes_through_and_says_why(client, text, options, reason, content):
    reply = create(client, text, options)
    assert (reply.upturn["reason"], reply.choices[0].message.content) == (reason, content)
    assert streamed(create(client, text, options, stream=True)) == content


def test_messages_parts_sampling_and_limits_reach_the_engine(client, engine):
    messages = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "One."},
        create(client).choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]},
    ]
    reply = create(
        client, messages=messages, temperature=0.2, top_p=0.5, max_completion_tokens=4, user="u"
    )
    request = engine.requests[-1]
    assert re.fullmatch(
        r".*system\nBe kind.*One.*ending: 2.*user\nA\nB<.*", tiny.decode(request.prompt_ids), re.S
    )
    assert (request.sampling.temperature, request.sampling.top_p, request.max_tokens) == (
        0.2,
        0.5,
        4,
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Kept", "length")


def test_choices_differ_and_a_seed_repeats_them(client):
    def texts(**fields):
        return [choice.message.content for choice in create(client, "Echo", n=3, **fields).choices]

    assert len(set(texts(seed=1))) == 3
    assert texts(seed=1) == texts(seed=1) != texts()


def test_a_stop_string_ends_generation_and_is_left_out(client, engine):
    engine.paused = lambda prompt_ids, sent: is_ending(prompt_ids) and sent > 9
    for content in (
        create(client, stop="endi").choices[0].message.content,
        streamed(create(client, stop=["endi", "never"], stream=True)),
    ):
        assert content == "Kept €.\n\nNew "
        assert engine.cancelled.acquire(timeout=30)


def test_thinking_goes_to_reasoning_content(client):
    message = create(client, "Think", {"enabled": False}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hmm.\n\nSo 1", "It is 1.")
    chunks = list(create(client, "Think", stream=True))
    assert (streamed(chunks, REASONING).strip(), streamed(chunks)) == ("Hmm.", "New ending: 2.")


def test_the_stream_has_a_role_one_id_a_finish_reason_usage_and_done(client):
    chunks = list(create(client, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1
    assert streamed(chunks) == CORRECTED
    assert (chunks[-2].choices[0].finish_reason, chunks[-2].upturn["corrected"]) == ("stop", True)
    assert chunks[-1].usage == create(client).usage
    body = {"messages": [{"role": "user", "content": "Why?"}], "stream": True}
    raw = httpx.post(f"{client.url}/v1/chat/completions", json=body).text
    assert raw.endswith("data: [DONE]\n\n") and "completion_tokens" not in raw


@pytest.mark.parametrize("keep_better", [False, True])
def test_nothing_is_shown_that_could_be_taken_back(start, engine, monkeypatch, keep_better):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.05)
    body = {"messages": [{"role": "user", "content": "Why?"}], "stream": True}

    def content_until_two_keep_alives(lines):
        seen, silences = "", 0
        while silences < 2:
            line = next(lines)
            silences += line.startswith(":") and engine.held
            if line.startswith("data: {"):
                seen += json.loads(line[6:])["choices"][0]["delta"].get("content", "")
        return seen

    def pause(in_ending, after):
        def paused(prompt_ids, sent):
            engine.held = is_ending(prompt_ids) == in_ending and sent == after
            return engine.held

        engine.held, engine.paused = False, paused

    pause(in_ending=False, after=20)
    with (
        start({"keep_better": keep_better}) as client,
        httpx.stream("POST", f"{client.url}/v1/chat/completions", json=body) as reply,
    ):
        lines = reply.iter_lines()
        assert content_until_two_keep_alives(lines) == ""
        pause(in_ending=True, after=3)
        assert content_until_two_keep_alives(lines) == ("" if keep_better else "Kept €.\n\nNew")


def test_the_draft_can_stream_live_as_reasoning(client):
    chunks = list(create(client, upturn={"stream_draft": True}, stream=True))
    assert (streamed(chunks, REASONING), streamed(chunks)) == (DRAFT, CORRECTED)


PIECES = ["<think>", "</think>", "<", "think", ">", "a", "b", "ab", "\n"]


@given(
    st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from([[], ["ab"], ["aab", "a\n"]])
)
def test_channels_do_not_depend_on_how_text_is_split(text, stops):
    def sort(pieces):
        channels = Channels(Thinking(THINK, True), [], stops, in_think=False)
        parts = [part for piece in pieces for part in channels.feed(piece)] + channels.feed(
            "", True
        )
        return [
            "".join(part for name, part in parts if name == wanted)
            for wanted in (CONTENT, REASONING)
        ]

    assert sort([text]) == sort(text)
    assert not any(stop in sort(text)[0] for stop in stops)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text parts"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "last message"),
        ({"presence_penalty": 0.5}, "presence_penalty is not supported"),
        ({"upturn": {"strategy": "os:getcwd"}}, "Unknown strategy"),
        ({"n": 17}, "16"),
        ({"text": "Why? " * 200}, "512-token context"),
        ({"upturn": {"cut": 3}}, "cannot be cut at 3"),
        ({"upturn": {"draft_ids": [10**9]}}, "vocabulary"),
    ],
)
def test_what_is_unsupported_gets_a_400_in_openais_shape(client, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        create(client, **fields)
    assert refusal.value.type == "invalid_request_error"


def test_the_guards(start):
    with start(api_key="secret") as client:
        with pytest.raises(openai.AuthenticationError):
            create(client)
        assert create(client.with_options(api_key="secret")).choices
        assert httpx.get(f"{client.url}/metrics").status_code == 401
        assert httpx.get(f"{client.url}/health").status_code == 200
        assert (
            httpx.get(f"{client.url}/health", headers={"Host": "rebound.test"}).status_code == 400
        )

        headers = {
            "Authorization": "Bearer secret",
            "Content-Type": "application/json",
            "Origin": "null",
        }
        for content, status in ((b" " * 3 * 2**20, 413), (b"[" * 10**5, 400), (b"\xff", 400)):
            reply = httpx.post(
                f"{client.url}/v1/chat/completions", content=content, headers=headers
            )
            assert (reply.status_code, list(reply.json())) == (status, ["error"])
            assert "access-control-allow-origin" not in reply.headers


def in_flight(client):
    return httpx.get(f"{client.url}/health", timeout=60).json()["in_flight"]


def test_a_full_queue_answers_429_and_each_client_gets_its_own_text(start, engine):
    engine.paused = lambda *_: True
    with start(max_in_flight=8) as client, ThreadPoolExecutor(8) as pool:
        answers = [pool.submit(create, client, f"Echo {n}") for n in range(8)]
        eventually(lambda: len(engine.requests) == 8)
        with pytest.raises(openai.RateLimitError) as refusal:
            create(client)
        assert refusal.value.response.headers["Retry-After"]
        engine.paused = lambda *_: False
        for n, reply in enumerate(answers):
            assert f"'Echo {n}'" in reply.result().choices[0].message.content
        assert in_flight(client) == 0


def test_a_client_that_leaves_stops_its_generation(client, engine):
    engine.paused = lambda *_: True
    with create(client, stream=True) as stream:
        next(stream)
        eventually(lambda: engine.requests)
    assert engine.cancelled.acquire(timeout=30)
    with pytest.raises(openai.APITimeoutError):
        create(client, timeout=1)
    assert engine.cancelled.acquire(timeout=30)
    eventually(lambda: in_flight(client) == 0)


def test_a_failing_engine_gives_502_logs_no_prompt_and_the_server_recovers(client, engine, caplog):
    engine.fail_after = 0
    with (
        caplog.at_level(logging.DEBUG, "upturn"),
        pytest.raises(openai.InternalServerError) as failure,
    ):
        create(client, "A private question")
    assert failure.value.status_code == 502
    assert "engine" in caplog.text and "private" not in caplog.text
    with pytest.raises(openai.APIError, match="engine failed"):
        list(create(client, stream=True))
    engine.fail_after = None
    assert create(client).choices[0].message.content == CORRECTED


def test_shutdown_finishes_what_is_in_flight(client, engine):
    engine.paused = lambda *_: True
    stream = create(client, stream=True)
    first = next(stream)
    client.stop()
    with pytest.raises(httpx.TransportError):
        eventually(lambda: not httpx.get(f"{client.url}/health"))
    engine.paused = lambda *_: False
    assert streamed(itertools.chain([first], stream)) == CORRECTED
