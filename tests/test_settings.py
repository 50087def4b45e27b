"""One set of settings serves `ask`, `demo`, `serve` and `eval`."""

import json
from importlib import metadata

import pytest
import typer
from support import thinker
from support.servers import Double
from support.thinker import Thinker

from upturn import cli
from upturn.engines.protocol import Sampling


def test_ask_reads_a_file_that_eval_takes_and_flags_win(upturn_command, model, tmp_path):
    with Double("vllm", engine := Thinker()) as server:
        server.context = 8192
        settings = {"model": str(model), "engine": server.url, "temperature": 0.5, "top_k": 3}
        settings |= {"strategies": ["auto@thinking_budget=100"], "prompt_suffix": " Be exact."}
        settings |= {"eval_examples": 4, "sampling_seed": 2, "timeout": 30}
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        (path := tmp_path / "mine.toml").write_text("".join(lines))
        flags = ["--config", path, "--top-k", 7, "--top-p", 0.5, "--json"]
        status, output, errors = upturn_command("ask", "What is 35 + 7?", *flags)
    assert (status, json.loads(output)["reason"]) == (0, "budget")
    assert engine.requests[0].sampling == Sampling(0.5, 7, 0.5)
    assert "7? Be exact." in thinker.decode(engine.requests[0].prompt_ids)
    assert "ignored: eval_examples." in errors


@pytest.mark.parametrize("command", [["ask", "Why?"], ["serve"], ["demo"]])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("temprature = 1", "temprature: no such setting"),
        ("strategies = ['vote', 'auto']", "Pick one with --strategy"),
        ("top_p =", "as TOML settings"),
    ],
)
def test_a_bad_file_is_refused_before_any_model_opens(
    upturn_command, tmp_path, command, text, cause
):
    (path := tmp_path / "mine.toml").write_text(text)
    status, _, errors = upturn_command(*command, "--config", path)
    assert status == 2 and cause in errors


def test_every_command_that_answers_has_the_same_flags_of_sampling_and_of_servers():
    commands = typer.main.get_command(cli.app).commands
    wanted = {
        "--temperature",
        "--top-k",
        "--top-p",
        "--prompt-suffix",
        "--timeout",
        "--concurrency",
    }
    for name in ("ask", "demo", "serve", "eval", "calibrate"):
        assert wanted <= {flag for each in commands[name].params for flag in each.opts}


def test_the_version_is_printed(upturn_command):
    assert upturn_command("--version")[:2] == (0, f"upturn {metadata.version('upturn')}\n")
