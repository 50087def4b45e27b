"""The install with no extra, which `make test` builds from a wheel."""

import os
import subprocess
from pathlib import Path

import httpx
import pytest
from support.servers import real_server
from support.thinker import Thinker
from support.upstreams import Upstream

BASE = Path(__file__).parents[1] / ".venv/base"
pytestmark = pytest.mark.skipif(not BASE.is_dir(), reason="needs .venv/base, from make test")


def upturn(folder, *arguments):
    return subprocess.run(
        [BASE / "bin/upturn", *arguments], cwd=folder, capture_output=True, text=True
    )


def test_it_is_light():
    files = [Path(folder, name) for folder, _, names in os.walk(BASE) for name in names]
    assert sum(file.lstat().st_size for file in files) <= 200e6
    heavy = {"torch", "transformers", "openvino", "scipy"}
    assert not heavy & {folder.name for folder in BASE.glob("lib/*/site-packages/*")}


def test_it_serves_an_upstream(tmp_path):
    with Upstream("vllm", Thinker(steps=50, varied=True)) as upstream:
        command = [BASE / "bin/upturn", "serve", "--engine", upstream.url, "--holdout", 0]
        with real_server(command, tmp_path / "log") as url:
            body = {"messages": [{"role": "user", "content": "What is 35 + 7?"}]}
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
            assert (reply["upturn"]["reason"], reply["upturn"]["answer"]) == ("sure", "42")
            assert httpx.get(url).is_success


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("ask Why?", "local"),
        ("serve", "local"),
        ("demo", "local"),
        ("bench", "local"),
        ("run --data gsm8k", "local"),
        ("serve --engine http://127.0.0.1:1 --heads default", "local"),
        ("eval --data gsm8k", "lab"),
        ("calibrate a.jsonl --output a", "lab"),
        ("replay a.jsonl", "lab"),
        ("report a", "lab"),
        ("table a --output b.jsonl", "lab"),
    ],
)
def test_a_command_that_lacks_its_extra_says_what_to_install_and_does_nothing(
    command, extra, tmp_path
):
    ended = upturn(tmp_path, *command.split())
    assert ended.returncode == 2 and f"[{extra}]" in ended.stderr and "pip install" in ended.stderr
    assert len(ended.stderr.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_it_asks_an_upstream(model, tmp_path):
    with Upstream("vllm", Thinker(steps=1)) as upstream:
        asked = upturn(tmp_path, "ask", "35 + 7?", "--engine", upstream.url, "--model", model)
    assert asked.stdout.endswith("So the answer is 42.\n")


def test_it_grades_and_knows_its_version(tmp_path):
    (tmp_path / "a.csv").write_text("response,answer\nSo \\boxed{(x+1)^2},x^2+2x+1\n")
    assert upturn(tmp_path, "grade", "a.csv").stdout.startswith("1 of 1 correct")
    assert upturn(tmp_path, "--version").stdout.startswith("upturn 0.")
