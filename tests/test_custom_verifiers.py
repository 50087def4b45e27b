import re
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support import tiny
from support.scripted import ScriptedEngine
from support.servers import Double
from test_workflow import run

import upturn
from upturn.answers.custom import CustomGrader

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("value", [True, False, 1, 0, 1.0, np.True_, None, re.match("a", "a")])
def test_what_a_verifier_may_return(value):
    assert CustomGrader(lambda *_: value)("a", "b") is bool(value)


async def later(*_):
    return False


@pytest.mark.parametrize(
    "verifier", [later, *(lambda *_, v=v: v for v in ((False, "failed"), 0.2, "no", 2, []))]
)
def test_any_other_value_is_an_error(verifier):
    with pytest.raises(upturn.InputError, match="must return a boolean"):
        CustomGrader(verifier)("a", "b")


def test_a_verifiers_identity_follows_its_code_constants_and_helpers():
    def compiled(source):
        names = {"__name__": "own"}
        exec(source, names)
        return names["check"]

    source = "LIMIT = 1\ndef near(a): return a < LIMIT\ndef check(a, b): return near(a)"
    edits = [source, source.replace("= 1", "= 2"), source.replace("<", ">"), source + " or b"]
    verifiers = [*map(compiled, edits), *(partial(compiled(source), b=b) for b in (1, 2))]
    assert len({CustomGrader(each).fingerprint for each in verifiers}) == len(verifiers)
    assert (
        CustomGrader(compiled(f"\n\n{source}")).fingerprint
        == CustomGrader(verifiers[0]).fingerprint
    )


def test_the_flag_trains_and_an_edited_verifier_is_refused_by_name(
    upturn_command, config, tmp_path
):
    file = tmp_path / "own.py"
    file.write_text("def check(answer, gold):\n    return answer == gold\n")
    flags = [x for key, value in config.items() for x in (f"--{key.replace('_', '-')}", value)]
    with Double("vllm", ScriptedEngine()) as server:
        command = ["run", *flags, "--engine", server.url, "--verifier", f"{file}:check"]
        assert upturn_command(*command)[0] == upturn_command(*command)[0] == 0
        file.write_text("def check(answer, gold):\n    return answer != gold\n")
        status, _, errors = upturn_command(*command)
    assert status == 2 and "verifier_hash" in errors


def test_an_edited_chat_template_is_refused_by_name(config, tmp_path):
    model = tiny.save_model(tmp_path / "model")
    run(config, model=model)
    (model / "chat_template.jinja").write_text("Be brief.\n" + tiny.CHATML)
    with pytest.raises(upturn.InputError, match="template_hash"):
        run(config, model=model)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("check", "module:function"),
        ("absent:check", "No module named"),
        ("math:pi", "no such function"),
        ("math:sqrt", "raised TypeError"),
    ],
)
def test_a_bad_verifier_exits_2(upturn_command, name, cause):
    file = ROOT / "examples/anagrams/responses.jsonl"
    status, _, errors = upturn_command("grade", file, "--verifier", name)
    assert status == 2 and cause in errors


def test_the_manuals_example(upturn_command, monkeypatch):
    manual, folder = (ROOT / "docs/data.md").read_text(), ROOT / "examples/anagrams"
    assert (folder / "anagrams.py").read_text() in manual
    command, output = re.search(r"\$ upturn (grade responses.*)\n([^`]+)", manual).groups()
    monkeypatch.chdir(folder)
    assert upturn_command(*shlex.split(command))[:2] == (0, output)
