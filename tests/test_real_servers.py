"""The manual's recipes for llama.cpp and Ollama, on the real programs and a real small model."""

import json
import queue
import re
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from support.live import relaying
from support.servers import real_ollama, real_server
from test_engine_contract import needs_program
from test_relay import ask, post
from test_serve import create, streamed

from upturn import Corrector, Decision, InputError
from upturn.core.episode import CLOSING_LINE
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import GREEDY, Request, generate
from upturn.lab.bench.gguf_file import write_gguf

pytestmark = pytest.mark.real

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is 2 + 3?"
MANUAL = Path(__file__).parents[1] / "docs/serving.md"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = Checkpoint.open(MODEL).weight_files[0].parent
    return write_gguf(folder, tmp_path_factory.mktemp("gguf") / "small.gguf", "Q8_0")


KINDS = [
    pytest.param("llama.cpp", marks=needs_program("llama-server")),
    pytest.param("Ollama", marks=needs_program("ollama")),
]


@pytest.fixture(scope="module", params=KINDS)
def upstream(request, gguf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    command = ["llama-server", "--model", gguf, "--threads", 1, "--jinja"]
    is_ollama = request.param == "Ollama"
    with real_ollama(gguf, folder) if is_ollama else real_server(command, folder / "log") as url:
        yield request.param, url


def test_the_manuals_recipe_answers_streams_and_passes_on(upstream, tmp_path):
    _, theirs = upstream
    recipe = re.sub(
        r"http://\S+", theirs, re.search(r"^upturn serve .*", MANUAL.read_text(), re.M)[0]
    )
    command = [sys.executable, "-m", *shlex.split(recipe), "--max-tokens", 48]
    with real_server(command, tmp_path / "log") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        reply = create(client, QUESTION, seed=1)
        assert reply.upturn["strategy"] == "auto"
        assert reply.choices[0].message.content and reply.usage.completion_tokens <= 48
        chunks = list(create(client, "Hello!", stream=True, temperature=0))
        assert len(chunks) > 5 and streamed(chunks).strip()

        schema = {"type": "object", "properties": {"n": {"enum": [5]}}, "required": ["n"]}
        body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
        body |= {"model": "small", "max_tokens": 24}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        ours, bare = (
            httpx.post(f"{each}/v1/chat/completions", json=body, timeout=120)
            for each in (url, theirs)
        )
        assert ours.json()["choices"][0].items() >= bare.json()["choices"][0].items()
        assert '"n"' in bare.json()["choices"][0]["message"]["content"]


STORY = "Write a long story about a heron."
# A story has near ties, which fall either way when a server reads its own tokens again as a prompt.
COPYING = (
    "Repeat this text exactly: The grey heron stands still in the shallow river at dawn, and waits "
    "there for a careless fish to swim past its long thin legs."
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
# The model cannot think, but under a template that opens the block, its story is taken for that.
OLLAMA_TEMPLATE = """
{{- range $i, $_ := .Messages }}{{- $last := eq (len (slice $.Messages $i)) 1 -}}
<|im_start|>{{ .Role }}
{{ if and $last .Thinking }}<think>
{{ .Thinking }}
</think>

{{ end }}{{ .Content }}{{ if or (not $last) (ne .Role "assistant") }}<|im_end|>
{{ end }}{{ if and $last (ne .Role "assistant") }}<|im_start|>assistant
<think>
{{ if and $.IsThinkSet (not $.Think) }}
</think>

{{ end }}{{ end }}{{ end }}"""


@pytest.fixture(scope="module", params=KINDS)
def thinking(request, gguf, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinking")
    template = shared / "data/chat_templates/Qwen-QwQ-32B.jinja"
    command = ["llama-server", "--model", gguf, "--threads", 1, "--chat-template-file", template]
    is_ollama = request.param == "Ollama"
    with (
        real_ollama(gguf, folder, OLLAMA_TEMPLATE)
        if is_ollama
        else real_server([*command, "--jinja"], folder / "log") as url,
        relaying(url) as client,
    ):
        yield request.param, SimpleNamespace(url=url), client


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_that_overruns_its_limit_still_gives_valid_json(thinking, stream):
    _, upstream, client = thinking
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    asked = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 60}
    alone = post(upstream, STORY, **asked).json()["choices"][0]
    assert (alone["message"]["content"], alone["finish_reason"]) == ("", "length")
    message, reason, told, usage = ask(client, STORY, stream, **asked, response_format=form)
    assert (json.loads(message["content"]), told["reason"]) == ({"city": "Oslo"}, "budget")
    assert reason == "stop" or message["content"][-1].isspace()  # which Ollama's grammar allows
    assert (
        0
        < usage["completion_tokens_details"]["reasoning_tokens"]
        < usage["completion_tokens"]
        <= 60
    )
    message, *_ = ask(client, STORY, stream, **asked)
    assert message["content"].strip() and message["reasoning"].endswith(CLOSING_LINE)


def test_a_trace_that_pauses_for_probes_goes_on_as_it_would_have(thinking):
    kind, upstream, client = thinking
    asked = {"model": client.models.list().data[0].id, "temperature": 0, "max_tokens": 40}
    probes = []

    def probing(episode):
        writing = episode.draft(final=True)
        probes.append(episode.open_probe(writing.think_to(8, 10)))
        return Decision(writing.finish())

    relay = client.service.relay
    client.service.relay = replace(
        relay, policy=replace(relay.policy, strategy=probing, short_answer=True)
    )
    message, *_ = ask(client, COPYING, True, **asked)
    client.service.relay = relay
    alone = post(upstream, COPYING, **asked).json()["choices"][0]["message"]
    whole = alone.get("reasoning") or alone["reasoning_content"]
    assert whole.startswith(message["reasoning"].rstrip()) and len(message["reasoning"]) > 70
    assert probes[0].logprobs and probes[0].said, kind


@needs_program("llama-server")
def test_a_tool_call_comes_back_as_llama_cpp_gives_it(gguf, shared, tmp_path):
    """The model's own template knows no tools. Qwen's has the same markers, and does."""
    template = shared / "data/chat_templates/qwen2_5.jinja"
    command = ["llama-server", "--model", gguf, "--threads", 1, "--chat-template-file", template]
    asked = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
    asked |= {"tool_choice": "required", "temperature": 0, "max_tokens": 60}
    with real_server([*command, "--jinja"], tmp_path / "log") as theirs, relaying(theirs) as ours:
        bare = openai.OpenAI(base_url=f"{theirs}/v1", api_key="unused")
        through, direct = (create(c, "Weather in Oslo?", **asked).choices[0] for c in (ours, bare))
        chunks = create(ours, "Weather in Oslo?", **asked, stream=True)
        calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    function = through.message.tool_calls[0].function
    assert function == direct.message.tool_calls[0].function
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Oslo"})
    assert through.finish_reason == direct.finish_reason
    assert "".join(call.function.arguments or "" for call in calls) == function.arguments


@pytest.mark.parametrize("budget", [1, 7, 12])
def test_characters_of_several_tokens_arrive_whole(upstream, budget):
    with Corrector.for_model(MODEL, engine=upstream[1], store=False) as corrector:
        chat = corrector.backend.reasoner.chat
        prompt = chat.inline("🦆a🦆a🦆a🦆a🦆a🦆a")
        [[whole]] = generate(corrector.backend.engine, [Request(prompt, budget, sampling=GREEDY)])
    assert whole.token_ids == prompt[:budget]


def test_a_trace_is_probed_and_stopped(upstream):
    def probe_once(episode):
        writing = episode.draft(sampling=GREEDY)
        probe = episode.probe(next(writing.checkpoints(8)))
        return Decision(probe.trace, confidence=probe.confidence)

    with Corrector.for_model(MODEL, probe_once, engine=upstream[1], store=False) as corrector:
        response = corrector.ask("Tom has 3 bags of 4 apples. How many apples has he?")
    assert response.answer and 0 < response.confidence <= 1
    assert response.usage.generated_tokens == 8 + response.usage.probe_tokens


def test_a_cancelled_request_frees_its_slot(upstream):
    kind, url = upstream
    with Corrector.for_model(MODEL, engine=url, store=False) as corrector:
        engine, prompt = (
            corrector.backend.engine,
            corrector.backend.reasoner.chat.inline("1, 2, 3, 4,"),
        )
        chunks = queue.SimpleQueue()
        cancel = engine.submit(Request(prompt, 2000, sampling=GREEDY), chunks.put)
        chunks.get(timeout=120)
        cancel()
        # Ollama has one slot, so this would have to wait for all 2,000.
        assert generate(engine, [Request(prompt, 5, sampling=GREEDY)])[0][0].logprobs
        assert chunks.qsize() < 1000
    if kind == "llama.cpp":
        while any(slot["is_processing"] for slot in httpx.get(f"{url}/slots").json()):
            time.sleep(0.2)
        written = re.findall(r'"n_decoded": ?(\d+)', httpx.get(f"{url}/slots").text)
        assert 0 < max(map(int, written)) < 1000


def test_another_models_vocabulary_is_refused(upstream, tiny_model):
    with pytest.raises(InputError, match="vocabulary"):
        Corrector.for_model(tiny_model, engine=upstream[1])
