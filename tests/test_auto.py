"""The default strategy, on a scripted thinking model: alone, and behind the server."""

import gc
import gzip
import json
import tracemalloc
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import thinker, tiny
from support.scripted import ScriptedEngine
from support.servers import Double
from support.thinker import STEP, Thinker
from test_proxy import served
from test_serve import create, streamed
from test_strategies import QUESTION, RIGHT, ask

from upturn import Corrector
from upturn.cli import answers
from upturn.core.config import THINKING_REASONER
from upturn.core.episode import CLOSING_LINE
from upturn.core.loops import loops
from upturn.server.tokens.channels import REASONING

REPLY = "So the answer is 42."


def unsure(steps, **traits):
    return Thinker(steps=steps, sure_after=10**6, varied=True, **traits)


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return tiny.save_model(folder, tokenizer=thinker.TOKENIZER, max_position_embeddings=40_000)


def test_a_sure_probe_ends_the_thinking_and_the_model_writes_the_reply(model):
    engine = Thinker(sure_after=11, in_segments=True, ending='{{"total": {}}}')
    response = ask(model, "auto", engine)
    thinking, _, reply = response.text.partition("</think>")
    assert thinking == f"<think>\n{STEP * 20}**Final Answer**\n\\boxed{{42}}\n"
    assert (reply.strip(), response.reason) == ('{"total": 42}', "sure")
    assert [probe["answer"] for probe in response.probes] == ["910", RIGHT]
    assert response.usage.generated_tokens == engine.produced
    ids = response.original_ids[: response.cut] + response.turn_ids + response.suffix_ids
    assert thinker.decode(ids[:-1]) == response.text


def test_a_probe_that_the_model_thinks_on_from_stops_nothing_however_probable(model):
    class Restless(Thinker):
        def reply(self, request, sample):
            if request.urgent:
                return thinker.encode("{42}\n\nBut wait, let me see."), -1e-9
            return super().reply(request, sample)

    response = ask(model, "auto", Restless(steps=60, varied=True))
    assert response.reason == "finished" and len(response.probes) > 3
    assert response.text == ask(model, "single", Restless(steps=60, varied=True)).text


@pytest.mark.parametrize(
    ("traits", "settings"),
    [
        ({}, {"tolerance": 0}),
        ({}, {"effort": "high"}),
        ({}, {"short_answer": False}),
        ({}, {"thinking": False}),
        ({"logprobs": False}, {}),
    ],
)
def test_where_it_may_not_or_cannot_probe_it_is_one_plain_response(model, traits, settings):
    response = ask(model, "auto", engine := Thinker(**traits), **settings)
    assert (len(engine.requests), response.answer, response.corrected) == (1, RIGHT, False)
    assert response.reason == ("no_short_answer" if "short_answer" in settings else "finished")


def test_a_model_that_does_not_think_gets_one_plain_response_to_its_contexts_end(tiny_model):
    engine = ScriptedEngine(lambda *_: "Fig, plum. " * 100)
    response = ask(tiny_model, "auto", engine)
    [request] = engine.requests
    assert (len(request.prompt_ids) + request.max_tokens, response.finish_reason) == (512, "length")


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"thinking_budget": 300}, 300),
        ({"effort": "minimal"}, 512),
        ({"effort": "low"}, 2048),
        ({"effort": "low", "thinking_budget": 700}, 700),
        ({"max_tokens": 1000}, 500),
        ({}, 8192 - 1024),
    ],
)
def test_thinking_that_runs_out_of_room_ends_at_a_paragraph_and_a_reply_follows(
    model, settings, most
):
    response = ask(model, "auto", unsure(300), **settings)
    assert response.text.endswith(f"with care.\n\n{CLOSING_LINE}\n</think>\n\n{REPLY}")
    assert (response.reason, response.finish_reason) == ("budget", "stop")
    assert 0.7 * most < response.cut <= most


def test_thinking_with_no_paragraph_is_ended_at_its_budget_and_none_is_thinking_off(model):
    engine = Thinker()
    engine.thinking = lambda: " ".join(map(str, range(900)))
    response = ask(model, "auto", engine, thinking_budget=300)
    assert response.cut == 300 and response.text.endswith(
        f"\n\n{CLOSING_LINE}\n</think>\n\n{REPLY}"
    )
    assert {ask(model, "auto", thinking_budget=n).text for n in (0, 1)} == {REPLY}


def test_a_thinking_budget_does_not_bound_the_reply(model):
    long = "Here is a long reply. " * 40
    for steps, reason in ((3, "no_short_answer"), (30, "budget")):
        response = ask(model, "auto", unsure(steps, ending=long), thinking_budget=300)
        assert response.text.endswith(long) and response.reason == reason


@settings(max_examples=40)
@given(
    st.integers(1, 3000),
    st.integers(0, 60),
    st.integers(0, 60),
    st.integers(1, 150),
    st.sampled_from([{}, {"chunk": 7}, {"in_segments": True}]),
)
def test_max_tokens_bounds_the_trace_its_probes_and_its_reply_together(
    model, limit, steps, sure_after, sentences, delivery
):
    engine = Thinker(steps, sure_after, varied=True, ending="It is {0}. " * sentences, **delivery)
    response = ask(model, "auto", engine, max_tokens=limit)
    assert response.usage.generated_tokens == engine.produced <= limit
    assert response.usage.probe_tokens <= 0.05 * len(response.original_ids)
    reply = response.text.rpartition("</think>")[2]
    assert limit < 10 or "It" in reply
    if response.finish_reason == "stop":
        assert reply.count("It is 42. ") == sentences
    else:
        assert response.usage.generated_tokens == limit


def test_a_prompt_that_nearly_fills_the_context_is_cut_off_and_no_error(model):
    response = ask(model, "auto", unsure(30), QUESTION + "?" * 8110)
    assert (response.reason, response.finish_reason) == ("budget", "length")


@pytest.mark.parametrize("sentence", [STEP, "So it goes on. ", "让我再检查一遍。"])
def test_a_loop_is_ended_and_the_model_answers(long_model, sentence):
    engine = Thinker(sure_after=10**6)
    engine.thinking = lambda: sentence * (30_000 // len(thinker.encode(sentence)))
    response = ask(long_model, "auto", engine, effort="high")
    assert (response.reason, response.answer) == ("loop", RIGHT) and response.cut < 6000


def test_no_published_trace_that_finished_loops_at_any_place_and_some_others_do(shared):
    with gzip.open(shared / "data/traces/thinking_texts.jsonl.gz") as file:
        rows = list(map(json.loads, file))

    def flagged(text):
        return any(loops(text[:end]) for end in range(500, len(text), 500))

    assert not any(flagged(row["text"]) for row in rows if row["finished"])
    assert sum(flagged(row["text"]) for row in rows if not row["finished"]) >= 5


def test_work_and_memory_grow_linearly_and_are_freed_with_the_reply(long_model):
    def cost(steps):
        engine = unsure(steps, in_segments=True)
        with Corrector.for_model(long_model, engine=engine, store=False) as corrector:
            episode = corrector.episode(corrector.backend.reasoner.prompt(QUESTION))
            tracemalloc.start()
            response = corrector.respond(episode)[0]
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            alive = [weakref.ref(each) for each in (episode, *episode.writings)]
            del episode
            assert not any(each() for each in alive)
        assert response.reason == "finished" and len(response.original_ids) > 40 * steps
        assert response.usage.probe_tokens < 0.05 * len(response.original_ids)
        return peak, sum(len(request.prompt_ids) for request in engine.requests)

    gc.disable()
    try:
        (small, few), (large, many) = cost(78), cost(780)
    finally:
        gc.enable()
    assert large < 20 * small and many < 25 * few and many < 20 * 32_000


def test_at_a_token_price_it_votes_and_returns_a_reply_of_the_models_own(model):
    def voted(price, **traits):
        return ask(model, "auto", unsure(8, **traits), token_price=price, seed=3)

    (one, some, most) = (voted(price, wrong=0.5) for price in (10, 0.01, 0))
    assert 1 == len(one.candidates) < len(some.candidates) < len(most.candidates) == 64
    assert most.text.endswith(REPLY) and most.confidence > 0.99
    assert len(voted(0, ending="A poem.").candidates) == 1


def test_the_traces_of_a_vote_are_the_numbered_samples_whatever_replies_come_between(model):
    ask(model, "auto", engine := Thinker(in_segments=True), token_price=1e-4)
    drafts = [r for r in engine.requests if thinker.decode(r.prompt_ids).endswith(thinker.OPENING)]
    assert len(drafts) > 1 and [r.samples for r in drafts] == [(n,) for n in range(len(drafts))]


def test_with_no_flags_ask_and_serve_take_smollm3_and_auto(monkeypatch):
    monkeypatch.setattr(Corrector, "for_model", lambda *given: given)
    assert answers.open_corrector() == (THINKING_REASONER, "auto")


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp"])
def test_it_stops_when_sure_in_front_of_each_kind_of_server(model, kind):
    with Double(kind, Thinker()) as server:
        server.context = 8192
        response = ask(model, "auto", server.url)
    assert (response.reason, response.answer) == ("sure", RIGHT)


def test_the_command_takes_the_dial_and_the_budget(upturn_command, model):
    with Double("vllm", Thinker()) as server:
        server.context = 8192
        command = ["ask", "Ana tiene 35 y gana siete. ¿Cuántos tiene?", "--json"]
        command += ["--model", model, "--engine", server.url]
        flags = ([], ["--tolerance", 0], ["--thinking-budget", 100])
        replies = [json.loads(upturn_command(*command, *each)[1]) for each in flags]
    assert [each["reason"] for each in replies] == ["sure", "finished", "budget"]
    assert {each["answer"] for each in replies} == {RIGHT}


@pytest.mark.parametrize(
    ("traits", "fields", "reason"),
    [
        ({}, {}, "sure"),
        ({"steps": 100, "sure_after": 999, "varied": True}, {}, "no_short_answer"),
        ({"steps": 150, "sure_after": 999}, {}, "loop"),
        ({}, {"max_tokens": 100}, "budget"),
        ({}, {"options": {"thinking_budget": 200}}, "budget"),
    ],
)
def test_chat_always_gets_the_models_whole_reply_streamed_or_not(model, traits, fields, reason):
    content = "Lima. A model writes `<think>` first, and `</think>` later."
    fields = dict(fields)
    options = fields.pop("options", None)
    with served(model, Thinker(**traits, ending=content, chunk=5)) as client:
        reply = create(client, "Name the capital of Peru.", options, **fields)
        chunks = list(create(client, "Name the capital of Peru.", options, stream=True, **fields))
    [choice] = reply.choices
    assert (choice.finish_reason, reply.upturn["reason"]) == ("stop", reason)
    assert streamed(chunks) == choice.message.content == content
    assert streamed(chunks, REASONING) == choice.message.reasoning_content


def test_each_effort_is_another_bound_on_chat(long_model):
    with served(long_model, unsure(250, in_segments=True)) as client:
        efforts = ("minimal", "low", "medium", "high")
        replies = [create(client, "Describe a heron.", reasoning_effort=each) for each in efforts]
    assert [round(len(r.choices[0].message.reasoning_content), -3) for r in replies] == [
        *(0, 2000, 8000, 11_000)
    ]


def test_one_token_gives_at_most_one_and_says_that_it_was_cut_short(model):
    with served(model, Thinker()) as client:
        reply = create(client, QUESTION, max_tokens=1)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("S", "length")
    assert reply.usage.completion_tokens == 1


def test_chat_that_stops_inside_its_thinking_gets_that_block_as_content(model):
    engine = ScriptedEngine(lambda *_: "<think>\nIt is Lima.", tokenizer=thinker.TOKENIZER)
    with served(model, engine) as client:
        assert (
            create(client, "Name the capital of Peru.").choices[0].message.content == "It is Lima."
        )


def test_our_closing_line_is_not_content_even_if_the_model_then_says_nothing(model):
    with served(model, Thinker(ending="")) as client:
        reply = create(client, QUESTION, {"thinking_budget": 100})
    assert reply.choices[0].message.content == (STEP * 2).strip()
