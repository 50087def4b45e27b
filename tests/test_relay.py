"""The relay, in front of doubles of each kind of upstream."""

import gc
import json
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
from support.live import eventually, relaying
from support.thinker import STEP, Thinker
from support.upstreams import CALL, KINDS, Upstream

from upturn import InputError
from upturn.core.episode import CLOSING_LINE
from upturn.server.relay.episode import ChatEpisode
from upturn.server.relay.passing import HEADER

QUESTION, REPLY = "What is 35 + 7?", "So the answer is 42."
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "sum", "schema": {"type": "object"}}}
IMAGE = [{"type": "text", "text": QUESTION}, {"type": "image_url", "image_url": {"url": "data:,"}}]
every_kind = pytest.mark.parametrize("kind", KINDS)


def unsure(steps=100, **more):
    return Thinker(steps=steps, sure_after=10**6, varied=True, **more)


def sure():
    return Thinker(steps=100, sure_after=15, varied=True)


@contextmanager
def relayed(kind, model=None, template=None, parser=True, settings=(), **options):
    # Ollama can go on inside the thinking only under a template that leaves a message as it is.
    template = template or ("inline" if kind == "ollama" else "field")
    with (
        Upstream(kind, model, template, parser) as upstream,
        relaying(upstream, settings, **options) as client,
    ):
        yield client, upstream


def post(to, text=QUESTION, **fields):
    body = {"model": "tiny", "messages": [{"role": "user", "content": text}], **fields}
    headers = {"Authorization": "Bearer key"}
    return httpx.post(f"{to.url}/v1/chat/completions", json=body, headers=headers, timeout=60)


def chunks_of(reply):
    *events, done = (line[6:] for line in reply.text.splitlines() if line.startswith("data: "))
    assert done == "[DONE]"
    return list(map(json.loads, events))


def ask(client, text=QUESTION, stream=False, **fields):
    """The message, the finish reason, `upturn` and the usage, however they arrived."""
    if not stream:
        reply = post(client, text, **fields).raise_for_status().json()
        [choice] = reply["choices"]
        return choice["message"], choice["finish_reason"], reply["upturn"], reply["usage"]
    reply = post(client, text, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, ending, last = chunks_of(reply.raise_for_status())
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert len({chunk["id"] for chunk in (*chunks, ending, last)}) == 1
    roles = sum("role" in delta for delta in deltas)  # Ollama names it every time
    assert deltas[0]["role"] and (roles == 1 or chunks[0]["system_fingerprint"] == "fp_ollama")
    assert not any(chunk["choices"][0]["finish_reason"] or chunk.get("usage") for chunk in chunks)
    names = ("content", "reasoning", "reasoning_content")
    message = {name: "".join(delta.get(name) or "" for delta in deltas) for name in names}
    if calls := [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]:
        joined = {name: "".join(call.get(name, "") for call in calls) for name in CALL}
        message["tool_calls"] = [{"function": joined}]
    return message, ending["choices"][0]["finish_reason"], ending["upturn"], last["usage"]


@every_kind
@pytest.mark.parametrize(
    "fields", [{}, {"tools": TOOLS}, {"response_format": SCHEMA}, {"max_tokens": 999}]
)
def test_left_alone_the_reply_is_the_upstreams_own(kind, fields):
    fields = {"presence_penalty": 1.5, "min_p": 0.05, "unheard_of": [1], **fields}
    with relayed(kind, Thinker(steps=5)) as (client, upstream):
        ours, theirs = post(client, **fields).json(), post(upstream, **fields).json()
        assert upstream.chats[0].items() >= fields.items() and len(upstream.chats) == 2
    [choice], message = ours["choices"], theirs["choices"][0]["message"]
    thought = message.get("reasoning") or message["reasoning_content"]
    message |= {"reasoning": thought, "reasoning_content": thought}
    thinking = ours["usage"].pop("completion_tokens_details")["reasoning_tokens"]
    assert abs(thinking - 5 * len(STEP)) < 15 and choice.pop("upturn") == ours.pop("upturn")
    ours.pop("timings", None)
    assert ours == {**theirs, "id": ours["id"]}


@every_kind
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kept", ["prose", "tools", "schema", "image"])
def test_thinking_ends_in_time_for_prose_a_call_or_valid_json(kind, stream, kept):
    fields = {"tools": {"tools": TOOLS}, "schema": {"response_format": SCHEMA}}.get(kept, {})
    with relayed(kind, model := unsure()) as (client, upstream):
        text = IMAGE if kept == "image" else QUESTION
        message, reason, told, usage = ask(
            client, text, stream, max_completion_tokens=600, **fields
        )
        assert upstream.chats[-1]["messages"][0]["content"] == text
        assert (
            post(upstream, max_tokens=600, **fields).json()["choices"][0]["finish_reason"]
            == "length"
        )
    if kept == "tools":
        assert (message["tool_calls"][0]["function"], reason) == (CALL, "tool_calls")
    else:
        assert (message["content"].strip(), reason) == (
            '{"total": 42}' if fields else REPLY,
            "stop",
        )
    thought, _, rest = message["reasoning_content"].partition(CLOSING_LINE)
    assert thought.endswith("\n\n") and model.thinking().startswith(thought) and not rest
    assert message["reasoning"] == message["reasoning_content"] and told["reason"] == "budget"
    thinking = usage["completion_tokens_details"]["reasoning_tokens"]
    assert 200 < thinking < usage["completion_tokens"] <= 600 and usage["prompt_tokens"]
    assert bool(told["undone"]) == (kind == "ollama" and kept == "schema")


@pytest.mark.parametrize(
    ("kind", "template", "parser"),
    [
        *((kind, name, True) for kind in KINDS for name in ("field", "inline", "opens")),
        *(("vllm", "inline", False), ("vllm", "opens", False), ("sglang", "opens", False)),
    ],
)
def test_a_form_is_found_for_each_template_with_a_reasoning_parser_or_none(kind, template, parser):
    with relayed(kind, model := unsure(), template, parser) as (client, upstream):
        message, *_ = ask(client, stream=True, max_tokens=600)
        first, *_, last = (chat["prompt"] for chat in upstream.chats)
    assert message["content"].strip() == REPLY and "think>" not in message["reasoning"]
    opened = first.removesuffix("<think>\n") + "<think>\n"
    assert last.startswith(opened + model.thinking(5)) and f"{CLOSING_LINE}\n</think>" in last


def test_where_no_continuation_keeps_the_thinking_a_new_turn_asks_for_the_reply():
    with relayed("vllm", model := unsure(), "drops") as (client, upstream):
        message, _, told, _ = ask(client, max_tokens=600)
    assert message["content"] == REPLY and "new turn" in told["undone"]["continuation"]
    assert upstream.chats[-1]["messages"][1]["content"].startswith(model.thinking(5))


@pytest.mark.parametrize(
    ("kind", "fields", "guard"),
    [
        ("other", {}, "guards"),
        ("vllm", {"add_generation_prompt": False}, "guards"),
        ("llamacpp", {"logprobs": True, "tools": TOOLS}, "guards"),
        ("sglang", {"response_format": SCHEMA}, "guards"),
        ("llamacpp", {"grammar": "root ::= .*"}, "loops"),
    ],
)
def test_what_cannot_be_done_safely_is_left_undone_and_named(kind, fields, guard):
    fields = {"max_tokens": 600, "thinking_token_budget": 9000, **fields}
    with relayed(kind, unsure(), "opens") as (client, upstream):
        _, reason, told, _ = ask(client, **fields)
    [chat] = upstream.chats
    assert (reason, list(told["undone"])) == ("length", [guard])
    if guard == "loops":
        assert 0 < chat["thinking_budget_tokens"] < 300 and chat["grammar"]
    else:
        assert chat.items() >= fields.items()


@every_kind
@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
def test_a_loop_is_ended_and_the_model_answers(kind, fields):
    with relayed(kind, Thinker(steps=700, sure_after=10**6)) as (client, _):
        message, _, told, _ = ask(client, **fields)
        assert httpx.get(f"{client.url}/holdout").json()["loops"] == 1
    assert told["reason"] == "loop" and len(message["reasoning"]) < 3000
    assert message.get("tool_calls") if fields else message["content"] == REPLY


@every_kind
@pytest.mark.parametrize("stream", [False, True])
def test_it_stops_when_sure_and_the_model_writes_the_reply(kind, stream):
    with relayed(kind, model := sure()) as (client, upstream):
        upstream.seconds_a_token = 0.0005
        message, reason, told, usage = ask(client, stream=stream)
    assert (message["content"], reason, told["reason"], told["answer"]) == (
        REPLY,
        "stop",
        "sure",
        "42",
    )
    thought, _, probe = message["reasoning"].partition("**Final Answer**")
    assert model.thinking().startswith(thought) and probe == "\n\\boxed{42}"
    assert usage["completion_tokens"] == told["usage"]["generated_tokens"] < 2500
    assert 0 < told["usage"]["probe_tokens"] < 0.05 * len(thought)
    assert upstream.probes[0].get("temperature", 0) == 0


@pytest.mark.parametrize("kind", ["llamacpp", "ollama"])
def test_a_stream_that_pauses_for_probes_has_no_hole_and_no_repeat(kind):
    with relayed(kind, model := unsure(30)) as (client, upstream):
        upstream.seconds_a_token = 0.001
        message, _, told, _ = ask(client, stream=True)
    assert (message["reasoning"], message["content"]) == (model.thinking() + "Wait, yes.", REPLY)
    assert len(upstream.chats) > 1 and told["reason"] == "finished"


@pytest.mark.parametrize(("slots", "probed"), [(4, True), (1, False)])
def test_a_seeded_request_never_pauses(slots, probed):
    with Upstream("llamacpp", unsure(30)) as upstream:
        upstream.slots, upstream.seconds_a_token = slots, 0.0005
        with relaying(upstream) as client:
            told = ask(client, seed=1)[2]
    assert (len(upstream.chats), bool(upstream.probes), "probes" in told["undone"]) == (
        1,
        probed,
        not probed,
    )


@pytest.mark.parametrize(
    "fields", [{"tools": TOOLS}, {"text": IMAGE}, {"reasoning_effort": "high"}]
)
def test_some_requests_take_no_probe(fields):
    with relayed("vllm", sure()) as (client, upstream):
        assert ask(client, **fields)[2]["reason"] != "sure" and not upstream.probes


@every_kind
def test_a_probe_that_fails_costs_only_the_early_stop(kind):
    with relayed(kind, model := sure()) as (client, upstream):
        upstream.fails_probes = True
        message, _, told, _ = ask(client, stream=True)
    assert (message["reasoning"], message["content"]) == (model.thinking() + "Wait, yes.", REPLY)
    assert "failed" in told["undone"]["probes"]


@pytest.mark.parametrize(
    "fields",
    [
        {"upturn": {"thinking_budget": 512}},
        {"thinking_token_budget": 512},
        {"thinking_budget_tokens": 512},
        {"reasoning_budget_tokens": 512, "reasoning_effort": "medium"},
        {"reasoning": {"max_tokens": 512}},
        {"thinking": {"type": "enabled", "budget_tokens": 512}},
        {"custom_params": {"thinking_budget": 512}},
        {"reasoning_effort": "minimal"},
        {"reasoning": {"effort": "minimal"}},
    ],
)
def test_every_spelling_of_a_budget(fields):
    with relayed("vllm", unsure()) as (client, upstream):
        message, *_ = ask(client, **fields)
    assert message["content"] == REPLY and 350 < len(message["reasoning"]) - len(CLOSING_LINE) < 550
    assert (
        not {"thinking_token_budget", "reasoning", "thinking", "upturn"} & upstream.chats[0].keys()
    )


@every_kind
@pytest.mark.parametrize("template", ["field", "opens"])
def test_every_spelling_of_thinking_off(kind, template):
    spellings = [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"think": False},
        {"reasoning": {"enabled": False}},
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"thinking_budget_tokens": 0},
    ]
    with relayed(kind, unsure(), template) as (client, _):
        for fields in spellings:
            message, _, _, usage = ask(client, **fields)
            assert (message["content"].strip(), message.get("reasoning")) == (REPLY, None)
            assert usage["completion_tokens_details"]["reasoning_tokens"] == 0


@pytest.mark.parametrize("kind", ["llamacpp", "vllm"])
def test_efforts_are_different_bounds_and_reach_the_template(kind):
    with relayed(kind, unsure(250)) as (client, upstream):
        efforts = ("minimal", "low", "medium", "high")
        sizes = [len(ask(client, reasoning={"effort": e})[0]["reasoning"]) for e in efforts]
    assert sizes == sorted(set(sizes)) and sizes[2] < 8600 < sizes[3]
    assert (upstream.chats[0]["prompt"][:3], upstream.chats[-1]["prompt"][:4]) == ("low", "high")


def test_thinking_that_is_excluded_is_still_governed():
    with relayed("vllm", unsure()) as (client, _):
        message, *_ = ask(client, stream=True, max_tokens=600, reasoning={"exclude": True})
    assert message == {"content": REPLY, "reasoning": "", "reasoning_content": ""}


@every_kind
@pytest.mark.parametrize("limit", [1, 8, 40, 1000])
def test_max_tokens_bounds_everything(kind, limit):
    with relayed(kind, unsure()) as (client, _):
        message, reason, _, usage = ask(client, max_tokens=limit)
    assert usage["completion_tokens"] <= limit and (limit == 1 or message["content"])
    assert reason == ("stop" if (message["content"] or "").strip() == REPLY else "length")


@every_kind
def test_with_no_limit_there_is_none_but_the_context(kind):
    with Upstream(kind, unsure(), "inline") as upstream:
        with relaying(upstream, {"tolerance": 0}) as client:
            assert ask(client)[2]["reason"] == "finished" and "max_tokens" not in upstream.chats[0]
        upstream.context = 2048
        with relaying(upstream) as client:
            message, _, told, _ = ask(client)
    assert (message["content"].strip(), told["reason"]) == (REPLY, "budget")


def test_once_the_reply_has_begun_it_is_never_cut_into_and_streams_as_it_is_written():
    ending = "It is {}. Quote <think> and </think>.\n\n" + STEP * 100
    with relayed("vllm", Thinker(steps=2, ending=ending)) as (client, upstream):
        upstream.holds = lambda _, tokens: tokens == 120
        stream = client.chat.completions.create(
            model="upturn",
            messages=[{"role": "user", "content": QUESTION}],
            stream=True,
            reasoning_effort="minimal",
        )
        content = next(text for chunk in stream if (text := chunk.choices[0].delta.content))
        upstream.holds = lambda *_: False
        content += "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert (content, len(upstream.chats)) == (ending.format(42), 1)


class Unclosed(Thinker):
    def reply(self, request, sample):
        ids, logprob = super().reply(request, sample)
        return (ids[:43] if len(ids) > 100 else ids), logprob


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_stops_inside_its_thinking_still_answers(stream):
    with relayed("llamacpp", Unclosed()) as (client, _):
        assert ask(client, stream=stream)[0]["content"] == STEP.strip()
        assert ask(client, stream=stream, tools=TOOLS)[1] == "tool_calls"
    with relayed("llamacpp", unsure()) as (client, _):
        assert ask(client, stream=stream, stop=["0003"])[0]["content"] == REPLY


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_several_choices_is_governed(stream):
    with relayed("llamacpp", unsure()) as (client, upstream):
        reply = post(client, n=3, seed=5, max_tokens=600, stream=stream)
    choices = [c["choices"][0] for c in chunks_of(reply)] if stream else reply.json()["choices"]
    for index in range(3):
        said = (c.get("delta", c.get("message")) for c in choices if c["index"] == index)
        assert "".join(each.get("content") or "" for each in said) == REPLY
    assert {chat["seed"] for chat in upstream.chats} == {5, 6, 7}
    assert stream or reply.json()["usage"]["prompt_tokens"] == len(post_prompt(upstream))


def post_prompt(upstream):
    return upstream.encode(upstream.chats[0]["prompt"])


@every_kind
@pytest.mark.parametrize("stream", [False, True])
def test_a_vote_returns_one_whole_reply_and_counts_all(kind, stream):
    with relayed(kind, Thinker(steps=3)) as (client, upstream):
        message, _, told, usage = ask(client, stream=stream, upturn={"strategy": "vote"})
        assert usage["completion_tokens"] == upstream.written
        assert ask(client, tools=TOOLS, upturn={"strategy": "vote"})[1] == "tool_calls"
    assert (message["content"], told["confidence"], len(told["candidates"])) == (REPLY, 1, 4)
    assert message["reasoning"].count("Wait, yes.") == (4 if stream else 1)


def test_the_servers_own_settings_are_defaults():
    settings = {
        "temperature": 0.3,
        "prompt_suffix": " Box it.",
        "max_tokens": 700,
        "thinking": True,
    }
    with relayed("vllm", unsure(), settings=settings) as (client, upstream):
        ask(client)
        count = len(upstream.chats)
        ask(client, "Hello!", temperature=1, max_tokens=300)
    sum_, chat = upstream.chats[0], upstream.chats[count]
    assert (sum_["temperature"], sum_["max_tokens"], "Box it" in sum_["prompt"]) == (0.3, 700, True)
    assert (chat["temperature"], chat["max_tokens"], "Box it" in chat["prompt"]) == (1, 300, False)
    assert "top_p" not in sum_


def test_messages_reach_the_template_in_a_form_that_it_reads():
    thought = {"type": "thinking", "thinking": "A greeting."}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Hello."}]},
        {"role": "user", "content": QUESTION},
    ]
    with relayed("vllm", Thinker(steps=1)) as (client, upstream):
        assert ask(client, messages=messages)[2]["reason"] == "finished"
    system, _, earlier, _ = upstream.chats[0]["messages"]
    assert system == {"role": "system", "content": "Be brief.\n\nBe kind."}
    assert earlier["reasoning"] == earlier["reasoning_content"] == "A greeting."
    assert earlier["content"] == [{"type": "text", "text": "Hello."}]


def test_it_serves_every_model_and_never_another_than_the_one_asked_for():
    with relayed("vllm", unsure(), settings={"model": "Owner/Tiny"}) as (client, upstream):
        for alias in ("upturn", "Owner/Tiny", ""):
            assert post(client, model=alias, tools=TOOLS, max_tokens=99).json()["model"] == "tiny"
        assert post(client, model="tinny").status_code == 404
        upstream.other_models = [{"id": "later", "owned_by": "vllm"}]
        reply = post(client, model="later", max_tokens=600).json()
        assert (reply["model"], reply["upturn"]["reason"]) == ("later", "budget")
        assert [each.id for each in client.models.list()] == ["tiny", "later"]
        assert client.models.retrieve("later").id == "later"
        assert "Name one" in post(client, model="upturn").json()["error"]["message"]
        assert httpx.get(f"{client.url}/holdout").json()["models"] == ["tiny", "later"]


def test_sglangs_adapter_answers_the_probes_too():
    with relayed("sglang", sure()) as (client, upstream):
        assert ask(client, model="tiny:mine")[2]["reason"] == "sure"
    assert {probe["lora_path"] for probe in upstream.probes} == {"mine"}


def test_at_start_it_says_what_the_upstream_can_do(caplog):
    with (
        caplog.at_level(logging.INFO, "upturn"),
        Upstream("vllm", Thinker(logprobs=False)) as upstream,
    ):
        upstream.listing = {"owned_by": "vllm-frontend-rs"}
        with relaying(upstream):
            assert "is vLLM" in caplog.text and "no log-probabilities" in caplog.text
        with (
            pytest.raises(InputError, match="serves tiny, and not huge"),
            relaying(upstream, {"served_model": "huge"}),
        ):
            pass
    with pytest.raises(InputError, match="cannot be reached"), relaying(upstream):
        pass


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 429, 503])
def test_an_upstreams_error_keeps_its_status_and_fields_but_not_our_key(
    monkeypatch, status, stream
):
    monkeypatch.setenv("UPTURN_ENGINE_API_KEY", "theirs")
    with relayed("vllm", Thinker(steps=1), api_key="key") as (client, upstream):
        upstream.faults = {0: status}
        reply = post(client, stream=stream)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, "refused")
        assert reply.json()["error"]["message"] == "Not now, Bearer ***"
        assert ask(client)[0]["content"] == REPLY and upstream.chats[1]["key"] == "Bearer theirs"


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    "fault",
    [
        {},
        {"choices": "x"},
        {"choices": [{"delta": {"content": 5}}]},
        {"error": {"message": "The upstream died"}},
        500,
    ],
)
def test_a_stream_or_continuation_that_fails_gives_a_clear_error(number, fault):
    with relayed("vllm", unsure()) as (client, upstream):
        upstream.faults = {number: fault}
        reply = post(client, max_tokens=600)
        assert reply.status_code in (500, 502)
        assert fault == 500 or "upstream" in reply.json()["error"]["message"]
        upstream.faults = {len(upstream.chats) + number: fault}
        with pytest.raises(openai.APIError):
            messages = [{"role": "user", "content": QUESTION}]
            list(
                client.chat.completions.create(
                    model="tiny", messages=messages, max_tokens=600, stream=True
                )
            )
        eventually(lambda: not (client.service.in_flight or upstream.active))


def test_stalled_streams_hold_up_no_other_and_time_out():
    with (
        relayed("vllm", Thinker(steps=1), settings={"timeout": 3}) as (client, upstream),
        ThreadPoolExecutor(70) as pool,
    ):
        upstream.holds = lambda body, _: "Wait" in body["messages"][0]["content"]
        waiting = [pool.submit(post, client, f"Wait {n}") for n in range(70)]
        eventually(lambda: upstream.active == 70)
        assert ask(client)[0]["content"] == REPLY
        upstream.holds = lambda *_: False
        for n, each in enumerate(waiting):
            assert each.result().json()["upturn"]["answer"] == str(n + 7)
        upstream.seconds_a_token = 4
        assert "silent for 3 s" in post(client).json()["error"]["message"]
        upstream.seconds_a_token = 0


def test_a_client_that_leaves_stops_the_upstream():
    with relayed("vllm") as (client, upstream):
        upstream.holds = lambda _, tokens: tokens == 9
        messages = [{"role": "user", "content": QUESTION}]
        with client.chat.completions.create(model="tiny", messages=messages, stream=True) as stream:
            next(stream)
        assert upstream.left.acquire(timeout=30)
        eventually(lambda: not client.service.in_flight)


def test_a_request_is_freed_with_its_reply_and_no_text_is_logged(caplog):
    model = Thinker(steps=3, wrong=1, ending="So \\boxed{{ann{}@example.org}}")
    with caplog.at_level(logging.DEBUG, "upturn"), relayed("vllm", model) as (client, _):
        gc.collect(), gc.disable()
        try:
            (
                ask(client, upturn={"strategy": "vote"}, seed=1),
                ask(client, max_tokens=99, stream=True),
            )
            eventually(lambda: not any(type(each) is ChatEpisode for each in gc.get_objects()), 10)
        finally:
            gc.enable()
        assert not client.service.relay.verifier.undecided
    assert "example.org" not in caplog.text and "35" not in caplog.text.replace(client.url, "")


def test_other_routes_pass_through_and_are_counted_but_nothing_outside_v1():
    headers = {"Authorization": "Bearer key"}
    with relayed("vllm", api_key="key") as (client, upstream):
        url = f"{client.url}/v1/embeddings?a=b"
        reply = httpx.post(url, json={"model": "upturn", "input": "x"}, headers=headers)
        assert (reply.json()["from"], reply.headers[HEADER]) == ("upstream", "route")
        _, path, sent, body = upstream.passed[0]
        assert (path, json.loads(body)["model"]) == ("/v1/embeddings?a=b", "tiny")
        assert "Authorization" not in sent
        assert (
            httpx.post(url, content=b'{"stream": true}', headers=headers).text.count("data: ") == 4
        )
        assert post(client, messages=[]).headers[HEADER] == "messages"
        assert post(client, upturn={"typo": 1}).status_code == 400
        assert httpx.get(f"{client.url}/v1/%2e%2e/props", headers=headers).status_code == 404
        assert httpx.delete(f"{client.url}/v1/files/a").status_code == 401
        from_a_page = {**headers, "Sec-Fetch-Site": "cross-site"}
        assert httpx.post(url, headers=from_a_page).status_code == 403
        assert len(upstream.passed) == 3
        post(client, max_tokens=99, upturn={"enabled": False})
        metrics = httpx.get(f"{client.url}/metrics", headers=headers).text
    assert 'upturn_tokens_total{kind="passed_through"} 14.0' in metrics
    assert "upturn_empty_replies_total 1.0" in metrics


def test_a_large_body_goes_whole_and_one_past_the_limit_reaches_no_one():
    image = {"type": "image_url", "image_url": {"url": "data:," + "x" * 20 * 2**20}}
    earlier = [{"role": "user", "content": QUESTION, "image": image}]
    with relayed("vllm", Thinker(steps=1)) as (client, upstream):
        assert ask(client, messages=earlier)[0]["content"] == REPLY
        assert post(client, [image] * 4).status_code == 413
        assert post(client, tools=[[]] * 2**21).status_code == 413
    assert [chat["messages"] for chat in upstream.chats] == [earlier]


def test_beyond_loopback_it_refuses_to_start_with_no_key(upturn_command, monkeypatch):
    monkeypatch.delenv("UPTURN_API_KEY", raising=False)
    status, _, errors = upturn_command(
        "serve", "--host", "0.0.0.0", "--engine", "http://127.0.0.1:1"
    )
    assert status == 2 and "UPTURN_API_KEY" in errors and "--allow-anyone" in errors
