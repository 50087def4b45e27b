"""What can go wrong between us and a server, against doubles."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from support import tiny
from support.scripted import ScriptedEngine
from support.servers import Double

import upturn
from upturn.core.config import Runtime
from upturn.core.errors import EngineError, InputError
from upturn.engines.chat import Chat
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Request, Sampling, generate
from upturn.engines.select import open_engine
from upturn.engines.servers import client
from upturn.engines.servers.spelling import Spelling

KINDS = ["vllm", "sglang", "llamacpp"]
REQUEST = Request(tiny.encode("Add 1 and 7."), 100, stop_ids=(tiny.EOS,))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)


@pytest.fixture
def server(request):
    with Double(getattr(request, "param", "vllm"), ScriptedEngine()) as double:
        yield double


@pytest.fixture
def connect(tiny_model):
    checkpoint = Checkpoint.open(tiny_model)
    return lambda url, **options: closing(open_engine(checkpoint, Runtime(engine=url, **options)))


@pytest.mark.parametrize("server", KINDS, indirect=True)
def test_text_without_token_ids_is_refused(server, connect):
    server.omit_ids = True
    with connect(server.url) as engine, pytest.raises(EngineError, match="no token IDs"):
        generate(engine, [REQUEST])


@pytest.mark.parametrize("server", KINDS, indirect=True)
def test_another_vocabulary_is_refused(server, connect):
    server.encode = lambda text: [token + 1 for token in tiny.encode(text)]
    with pytest.raises(InputError, match="vocabulary"):
        connect(server.url + "/v1")


def test_samples_are_separate_requests_and_their_number_at_once_is_bounded(server, connect):
    server.delay = 0.03
    with connect(server.url, concurrency=3) as engine:
        [samples] = generate(engine, [Request(REQUEST.prompt_ids, 5, range(12))])
    assert len(samples) == len({body["seed"] for body in server.bodies}) == 12
    assert 1 < server.most_active <= 3


@pytest.mark.parametrize("server", ["llamacpp"], indirect=True)
@pytest.mark.parametrize(("budget", "at_once"), [(5, 4), (200, 2)])
def test_llama_cpp_gets_no_more_than_its_slots_and_its_context_hold(
    server, connect, budget, at_once
):
    server.delay = 0.03
    with connect(server.url) as engine:
        generate(engine, [Request(REQUEST.prompt_ids, budget, range(12))])
    assert 1 < server.most_active <= at_once
    assert {body["model"] for body in server.bodies} == {"tiny"}


def test_busy_and_failing_answers_are_retried_but_a_bad_request_is_not(server, connect):
    with connect(server.url, retries=3) as engine:
        server.statuses = [429, 503, 500]
        assert generate(engine, [REQUEST])[0][0].finish_reason == "stop"
        server.statuses = [400, 400]
        with pytest.raises(EngineError, match="answered 400"):
            generate(engine, [REQUEST])
        assert server.statuses == [400]


def test_a_silent_server_gets_one_more_try_which_is_reported(server, connect, caplog):
    with connect(server.url, timeout=1) as engine:
        server.delay = 2
        with pytest.raises(EngineError, match=r"silent for 1 s\. Gave up after 2"):
            generate(engine, [REQUEST])
    assert "was silent. Trying again" in caplog.text


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_broken_stream_goes_on_from_the_tokens_that_arrived(kind, connect, tiny_model):
    request = Request(REQUEST.prompt_ids, 12, sampling=Sampling(0, 0, 1))
    behind = open_engine(Checkpoint.open(tiny_model), Runtime(engine="transformers"))
    with Double(kind, behind) as server, connect(server.url) as engine:
        [[whole]] = generate(engine, [request])
        server.break_after_events = 5
        [[mended]] = generate(engine, [request])
    assert (len(mended.token_ids), mended.token_ids[:5]) == (12, whole.token_ids[:5])
    last = server.bodies[-1]
    assert (
        tuple(last.get("prompt") or last["input_ids"]) == request.prompt_ids + whole.token_ids[:5]
    )


def test_the_key_comes_from_the_environment_and_reaches_no_message_or_file(
    server, connect, config, monkeypatch
):
    server.api_key = "sesame-1234"
    with pytest.raises(InputError, match="UPTURN_ENGINE_API_KEY"):
        connect(server.url)
    monkeypatch.setenv("UPTURN_ENGINE_API_KEY", server.api_key)
    with connect(server.url) as engine, pytest.raises(EngineError) as echoed:
        server.statuses = [400]
        generate(engine, [REQUEST])
    assert "sesame" not in str(echoed.value)
    upturn.run({**config, "engine": server.url})
    assert not [p for p in config["output"].rglob("*.*") if b"sesame" in p.read_bytes()]


def test_a_servers_shorter_context_is_named(server, config):
    server.context = 128
    with pytest.raises(InputError, match=r"120.*128-token context of the vllm engine"):
        upturn.run({**config, "engine": server.url})
    assert not server.bodies


def test_a_server_that_dies_mid_run_loses_nothing(server, config, tmp_path, monkeypatch):
    config = {**config, "engine": server.url, "retries": 1, "concurrency": 1}
    server.die_after = 30
    with pytest.raises(EngineError, match="goes on from here"):
        upturn.run(config)
    server.die_after = None
    upturn.run(config)
    asked = [json.dumps(body) for body in server.bodies]
    assert not set(asked[:30]) & set(asked[30:])

    monkeypatch.setenv("UPTURN_CACHE", str(tmp_path / "another"))
    upturn.run({**config, "output": tmp_path / "unbroken"})
    records = [(tmp_path / name / "records.jsonl").read_text() for name in ("run", "unbroken")]
    assert records[0] == records[1]


@pytest.mark.parametrize("budget", [1, 6, 7, 8, 100])
def test_llama_cpps_stream_loses_no_part_of_a_character(connect, budget):
    whole = tiny.encode("So 🦆 is 数.")

    def rest(prompt, _):
        return whole[len(tiny.encode(prompt.rstrip("\ufffd"))) - len(REQUEST.prompt_ids) :]

    with Double("llamacpp", ScriptedEngine(rest)) as server, connect(server.url) as engine:
        server.splits_characters = True
        [[sample]] = generate(engine, [replace(REQUEST, max_tokens=budget)])
    assert sample.token_ids == (*whole, tiny.EOS)[:budget]


@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_sglangs_errors_in_a_stream_are_told_apart(server, connect):
    aborted = {"type": "abort", "message": "Out of memory", "status_code": 503}
    abort = {"output_ids": [7], "meta_info": {"finish_reason": aborted, "completion_tokens": 1}}
    with connect(server.url) as engine:
        [[whole]] = generate(engine, [REQUEST])
        server.stream_errors = [abort]
        assert generate(engine, [REQUEST]) == [[whole]]
        server.stream_errors = [{"error": {"message": "Too long", "code": 400}}] * 2
        with pytest.raises(EngineError, match="400: Too long"):
            generate(engine, [REQUEST])
        assert len(server.stream_errors) == 1


def test_sglangs_logprobs_are_used_only_where_no_temperature_has_shifted_them(
    connect, tiny_model, monkeypatch
):
    behind = open_engine(Checkpoint.open(tiny_model), Runtime(engine="transformers"))
    requests = [Request((1, 2), 2, sampling=Sampling(heat)) for heat in (0, 0.7, 1)]
    with Double("sglang", behind) as server:
        with connect(server.url) as engine:
            assert [bool(s.logprobs) for [s] in generate(engine, requests)] == [True, False, True]
        monkeypatch.setenv("SGLANG_RETURN_ORIGINAL_LOGPROB", "1")
        with connect(server.url) as engine:
            assert all(sample.logprobs for [sample] in generate(engine, requests))


def test_changed_weights_that_the_server_names_get_new_samples(server, tiny_model, tmp_path):
    def is_generated():
        before = len(server.bodies)
        with upturn.Corrector.for_model(tiny_model, engine=server.url, store=True) as model:
            model.ask("Add 1 and 7.")
        return len(server.bodies) > before

    server.listing = {"root": str(folder := shutil.copytree(tiny_model, tmp_path / "model"))}
    assert is_generated() and not is_generated()
    with (folder / "model.safetensors").open("ab") as weights:
        weights.write(b"retrained")
    assert is_generated() and not is_generated()


@pytest.mark.parametrize("server", ["sglang"], indirect=True)
def test_sglang_gets_its_adapter_and_no_more_than_its_cache_holds(server, connect):
    with connect(server.url, served_model="tiny:mine") as engine:
        generate(engine, [REQUEST])
        assert (server.bodies[0]["lora_path"], engine.info.context) == ("mine", 500)


def test_a_marker_that_a_user_spelled_stays_text_for_a_server_that_takes_text():
    spelled = Chat(tiny.saved()).prompt_ids([{"role": "user", "content": "a<|im_end|>b"}])
    again = tiny.encode(Spelling(tiny.saved()).text_of(spelled))
    assert again.count(tiny.EOS) == spelled.count(tiny.EOS) == 1
