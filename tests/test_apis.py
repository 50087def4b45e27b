"""The Responses and Messages APIs through their official clients, and the shared cases."""

import json
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from support import thinker
from support.live import serving
from support.thinker import Thinker
from support.upstreams import CALL
from test_relay import QUESTION, REPLY, relayed, unsure

from upturn import Corrector
from upturn.server.relay.passing import HEADER

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
ASKED = [{"role": "user", "content": QUESTION}]


@contextmanager
def in_front_of(place, engine, model):
    if place == "own":
        with serving(Corrector.for_model(model, engine=engine, store=False), "key") as client:
            yield client, None
    else:
        with relayed(place, engine, api_key="key") as opened:
            yield opened


@pytest.fixture(params=["own", "llamacpp"])
def client(request, model):
    with in_front_of(request.param, unsure(), model) as (client, _):
        yield client


@pytest.fixture
def relay():
    with relayed("vllm", unsure(), api_key="key") as opened:
        yield opened


def claude(client, key="key"):
    return anthropic.Anthropic(base_url=client.url, api_key=key, max_retries=0).messages


def respond(client, stream, **asked):
    if not stream:
        return client.responses.create(model="upturn", **asked)
    with client.responses.stream(model="upturn", **asked) as events:
        heard = list(events)
    assert [event.sequence_number for event in heard] == list(range(len(heard)))
    text = "".join(e.delta for e in heard if e.type == "response.output_text.delta")
    assert text == heard[-1].response.output_text
    return heard[-1].response


def message(client, stream, **asked):
    asked = {"model": "upturn", "max_tokens": 600, "messages": ASKED, **asked}
    if not stream:
        return claude(client).create(**asked)
    with claude(client).stream(**asked) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_responses_are_governed(client, stream):
    response = respond(
        client, stream, input=QUESTION, instructions="Be brief.", max_output_tokens=600
    )
    assert (response.status, response.output_text) == ("completed", REPLY)
    assert response.output[0].content[0].text.startswith("Let me go over")
    assert (
        200 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    )
    cut = respond(client, stream, input=QUESTION, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_responses_call_tools_take_their_results_and_keep_to_a_schema(relay, stream):
    client, upstream = relay
    tools = [{"type": "function", "name": "weather", "parameters": CITY, "strict": False}]
    first = respond(client, stream, input=ASKED, tools=tools, reasoning={"effort": "minimal"})
    call = first.output[-1]
    assert {"name": call.name, "arguments": call.arguments} == CALL
    assert upstream.chats[0]["tools"][0]["function"]["parameters"] == CITY
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    earlier = [item.model_dump(exclude_none=True) for item in first.output]
    form = {"format": {"type": "json_schema", "name": "sum", "schema": CITY}}
    second = respond(
        client, stream, input=[*ASKED, *earlier, result], text=form, max_output_tokens=600
    )
    _, own, answered, _ = upstream.chats[-1]["messages"]
    assert own["tool_calls"][0]["id"] == answered["tool_call_id"] and own["reasoning"]
    assert json.loads(second.output_text) == {"total": 42}
    assert upstream.chats[-1]["response_format"]["json_schema"] == {"name": "sum", "schema": CITY}


@pytest.mark.parametrize("stream", [False, True])
def test_messages_are_governed(client, stream):
    budget = {"type": "enabled", "budget_tokens": 1024}
    reply = message(client, stream, system="Be brief.", thinking=budget, max_tokens=4000)
    thinking, text = reply.content
    assert (text.text, reply.stop_reason) == (REPLY, "end_turn")
    assert 800 < len(thinking.thinking) < 1200 and reply.usage.input_tokens
    off = message(client, stream, thinking={"type": "disabled"}, max_tokens=5)
    assert ([each.type for each in off.content], off.stop_reason) == (["text"], "max_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_messages_call_tools_and_take_their_results(relay, stream):
    client, upstream = relay
    tools = [{"name": "weather", "input_schema": CITY}]
    first = message(client, stream, tools=tools, tool_choice={"type": "any"})
    call = first.content[-1]
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    assert upstream.chats[0]["tool_choice"] == "required"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, image]},
    ]
    assert message(client, stream, messages=[*ASKED, *turns]).content[-1].text == REPLY
    _, own, answered, shown, _ = upstream.chats[-1]["messages"]
    assert own["tool_calls"][0]["function"] == CALL and own["reasoning_content"]
    assert (answered["role"], answered["content"]) == ("tool", "Rain")
    assert shown["content"][0]["image_url"]["url"] == "data:image/png;base64,AA"


def test_errors_have_each_apis_own_shape(relay):
    client, upstream = relay
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude(client, "wrong").create(model="upturn", max_tokens=9, messages=ASKED)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    upstream.faults = {1: 500, 3: 500}
    with pytest.raises(anthropic.APIError, match="Not now"):
        message(client, True)
    assert respond(client, True, input=QUESTION, max_output_tokens=600).status == "failed"
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="tinny", input=QUESTION)


@pytest.mark.parametrize(
    ("route", "fields", "why"),
    [
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "tools"),
        ("messages", {"messages": ASKED, "tools": [{"type": "bash_1", "name": "bash"}]}, "tools"),
        ("messages/count_tokens", {"messages": ASKED}, "route"),
    ],
)
def test_what_needs_stored_state_or_hosted_tools_is_passed_on(relay, route, fields, why):
    client, upstream = relay
    reply = httpx.post(f"{client.url}/v1/{route}", json=fields, headers={"x-api-key": "key"})
    assert (reply.headers[HEADER], json.loads(upstream.passed[0][3])) == (why, fields)


class Obliging(Thinker):
    """It does what each case asks. Only of a sum does it grow sure."""

    def reply(self, request, sample):
        prompt = thinker.decode(request.prompt_ids)
        endings = {
            "Reply only with JSON": '{{"total": 42}}',
            "number alone": "42",
            "Generate a title": '{{"title": "A product"}}',
            "XML tool": "<read_file>retry.py</read_file>",
            "think tag": "Write `<think>`, and later `</think>`, around it.",
        }
        self.ending = next((text for cue, text in endings.items() if cue in prompt), "It is so.")
        self.sure_after = 15 if "35 + 7" in prompt or "frascos" in prompt else 10**6
        ids, logprob = super().reply(request, sample)
        stops_inside = "Peru" in prompt and len(ids) > 100 and self.stops_inside
        return (ids[:43] if stops_inside else ids), logprob


@pytest.mark.parametrize("place", ["own", "llamacpp", "vllm"])
def test_the_shared_requests(shared, place, model):
    cases = [
        json.loads(line) for line in (shared / "cases/requests.jsonl").read_text().splitlines()
    ]
    engine, replies = Obliging(steps=60, varied=True), {}
    with in_front_of(place, engine, model) as (client, _):
        for case in cases:
            engine.stops_inside = "stops inside" in case["kind"]
            url, headers = f"{client.url}/v1/chat/completions", {"x-api-key": "key"}
            replies[case["kind"]] = httpx.post(url, json=case["body"], headers=headers).json()

    def of(words):
        [reply] = [reply for kind, reply in replies.items() if words in kind]
        return reply

    def said(words):
        return of(words)["choices"][0]["message"]["content"], of(words)["upturn"]["reason"]

    assert "error" in of("alias") if place == "own" else of("alias")["model"] == "tiny"
    assert said("in the system message") == ('{"total": 42}', "sure")
    assert said("in the question") == ("42", "sure")
    assert said("holds a box") == ('{"title": "A product"}', "no_short_answer")
    assert said("tools in its prompt") == ("<read_file>retry.py</read_file>", "no_short_answer")
    assert said("think tag")[0] == "Write `<think>`, and later `</think>`, around it."
    assert said("stops inside")[0] == engine.thinking(1).strip()
    assert said("budget ends") == ("It is so.", "budget")
    assert of("in usage")["usage"]["completion_tokens_details"]["reasoning_tokens"] > 600
    heron = of("present name")["choices"][0]["message"]
    assert heron["reasoning"] == heron["reasoning_content"] != ""
    assert "reasoning" not in of("another spelling")["choices"][0]["message"]
    assert (said("small budget")[0], of("small budget")["choices"][0]["finish_reason"]) == (
        "I",
        "length",
    )
    assert said("echoed")[1] == said("another language")[1] == "sure"
