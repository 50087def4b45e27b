import json
import signal
import subprocess
import sys

import pytest
from support import tiny
from support.scripted import ScriptedEngine, no_cut_rescues
from support.servers import Double
from test_workflow import run

from upturn.engines.local.checkpoint import LocalCheckpoint


@pytest.fixture
def upturn(upturn_command):
    return upturn_command


@pytest.fixture
def flags(config):
    return [
        part for key, value in config.items() for part in (f"--{key.replace('_', '-')}", str(value))
    ]


def test_help_loads_no_torch():
    code = (
        "import sys, upturn.cli; upturn.cli.app(['--help'], standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    assert "demo" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_train_eval_ask_demo_and_report(upturn, flags, config, tmp_path):
    with Double("vllm", ScriptedEngine()) as server:
        engine = ["--engine", server.url]
        assert "| Rollouts | 48 | 5,760 | 0 |" in upturn("train", *flags, *engine, "--dry-run")[1]
        assert upturn("train", *flags, *engine)[0] == 0
        heads = [*engine, "--heads", config["output"]]
        status, table, _ = upturn(
            "eval",
            *heads,
            "--data",
            config["data"],
            "--eval-examples",
            3,
            "--output",
            tmp_path / "eval",
        )
        assert status == 0 and "On 3 validation questions" in table
        assert upturn("report", tmp_path / "eval")[1] == table

        reply = json.loads(upturn("ask", "Add 1 and 7.", *heads, "--threshold", 1, "--json")[1])
        public = "text answer gate_score corrected action cut usage rounds "
        public += "prompt_ids original_ids turn_ids suffix_ids"
        assert set(public.split()) <= set(reply)
        assert upturn("ask", "Add 1 and 7.", *heads, "--threshold", 1)[1] == reply["text"] + "\n"

        server.context, server.engine.script = 512, lambda prompt, _: "One.\n\nIt is 53."
        shown = upturn("demo", *heads, "--threshold", 1)[1]
        assert [
            shown.count(label)
            for label in ("Gate score", "Kept", "Dropped", "Inserted", "New ending")
        ] == [4] * 5


def test_a_named_failure_exits_3(upturn, flags, config):
    with Double("sglang", ScriptedEngine(no_cut_rescues)) as server:
        status, _, errors = upturn("run", *flags, "--engine", server.url)
    assert status == 3 and "no_rescue_signal" in errors
    assert (config["output"] / "failure.json").is_file()


def test_bad_input_exits_2_with_one_message_before_any_weights_load(
    upturn, flags, config, tiny_heads, tmp_path, monkeypatch
):
    monkeypatch.setattr(LocalCheckpoint, "load", None)
    other = tiny.save_model(tmp_path / "other", seed=1)
    mute = tiny.save_model(
        tmp_path / "mute", tokenizer=tiny.make_tokenizer("{{ messages[0].content }}")
    )
    (tmp_path / "typo.toml").write_text("stepz = 3")
    cases = {
        "group: Input should be greater": ["run", *flags, "--group", 0],
        "stepz: no such setting": ["run", *flags, "--config", tmp_path / "typo.toml"],
        "unknown preset": ["run", *flags, "--preset", "best"],
        "No such file": ["run", *flags, "--data", "absent.jsonl"],
        "too few": ["run", *flags, "--train-examples", 99],
        "Cannot get the model": ["run", *flags, "--model", "not a model"],
        "no config.json": ["run", *flags, "--model", tmp_path],
        "Unknown engine": ["run", *flags, "--engine", "warp"],
        "not available": ["run", *flags, "--device", "cuda:99"],
        "600 tokens": ["run", *flags, "--max-tokens", 600],
        "cannot give the turn glue": ["run", *flags, "--model", mute],
        "trained on the encoder": ["eval", *flags, "--heads", tiny_heads, "--encoder", other],
        "No heads at": ["ask", "Why?", "--heads", "best"],
        "no run has ended": ["report", tmp_path],
    }
    for cause, arguments in cases.items():
        status, output, errors = upturn(*arguments)
        assert (status, output, errors.count("Error: ")) == (2, "", 1), cause
        assert cause in errors
    assert not config["output"].exists()


def test_after_ctrl_c_the_same_command_goes_on(upturn, flags, config):
    # A shell's background job ignores SIGINT, and the child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Double("vllm", ScriptedEngine()) as server:
        arguments = ["run", *flags, "--engine", server.url]
        child = subprocess.Popen(
            [sys.executable, "-m", "upturn", *arguments], stderr=subprocess.PIPE, text=True
        )
        server.delay = 0.5
        next(line for line in child.stderr if line.startswith("Rollouts: done"))
        child.send_signal(signal.SIGINT)
        assert "Traceback" not in child.communicate(timeout=60)[1]
        assert child.returncode == 130
        server.delay = 0
        assert upturn(*arguments)[0] == 0
    rollouts = [body for body in server.bodies if "Resolve" not in tiny.decode(body["prompt"])]
    assert len(rollouts) == 48 + 16


def test_data_and_grade(upturn, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("Task,Response,Gold\nWhy?,The answer is 4.,4\nHow?,No idea,5\n")
    rows = upturn("data", path, "--question-column", "task", "--json")[1].splitlines()
    assert json.loads(rows[1]) == {"question": "How?", "answer": "5"}
    assert list(map(json.loads, upturn("grade", path, "--json")[1].splitlines())) == [
        {"extracted": "4", "correct": True, "answer_source": "stated", "undecided": None},
        {"extracted": None, "correct": False, "answer_source": "none", "undecided": None},
    ]


def test_bench_gives_every_engine_the_same_work(upturn, tiny_model):
    status, output, _ = upturn(
        "bench", "--model", tiny_model, "--engine", "transformers", "--suffixes", 2, "--json"
    )
    baseline, engine = map(json.loads, output.splitlines())
    assert (status, baseline["engine"], engine["engine"]) == (0, "generate", "transformers")
    assert baseline["tokens"] == engine["tokens"] == engine["suffix_tokens"] > 0
    assert engine["reused_prompt_tokens"] > engine["prompt_tokens"] / 2


def test_a_file_of_questions_is_answered_resumably(upturn, tiny_heads, tmp_path):
    questions, output = tmp_path / "questions.csv", tmp_path / "answers.jsonl"
    questions.write_text("question\n" + "".join(f"Add {n} and 7.\n" for n in range(5)))
    with Double("vllm", ScriptedEngine()) as server:
        command = ["ask", "--file", questions, "--heads", tiny_heads, "--engine", server.url]
        assert upturn(*command, "--output", output)[0] == 0
        whole, asked = output.read_text(), len(server.bodies)
        output.write_text(whole[: len(whole) // 2])
        assert upturn(*command, "--output", output)[0] == 0
        assert (output.read_text(), len(server.bodies)) == (whole, asked)
        assert upturn(*command, "--output", questions)[0] == 2
    assert [json.loads(row)["question"][4] for row in whole.splitlines()] == list("01234")


def test_finished_answers_are_kept_unless_told_otherwise(upturn, tiny_model, tmp_path):
    questions, output = tmp_path / "questions.csv", tmp_path / "answers.jsonl"
    questions.write_text("question\n" + "".join(f"Add {n} and 7.\n" for n in range(5)))
    (other := tmp_path / "other.csv").write_text("question\nAdd 0 and 7.\nAdd 9 and 7.\n")
    with Double("vllm", ScriptedEngine()) as server:
        command = ["ask", "--model", tiny_model, "--engine", server.url, "--output", output]
        assert upturn(*command, "--file", questions)[0] == 0
        whole = output.read_text()
        for flags, cause in [
            (["Add 0 and 7."], "more than 1 answers"),
            (["--file", other], "at line 2"),
            (["--file", questions, "--seed", 1], "seed (0 to 1)"),
            (["--file", questions, "--effort", "low"], "effort (None to 'low')"),
        ]:
            status, _, errors = upturn(*command, *flags)
            assert (status, output.read_text()) == (2, whole) and cause in errors

        with questions.open("a") as file:
            file.write("Add 8 and 7.\n")
        server.statuses = [400]
        assert (upturn(*command, "--file", questions)[0], output.read_text()) == (1, whole)
        # As the release wrote it, and as an editor saved it.
        rows = [{**json.loads(line), "job": None} for line in whole.splitlines()]
        output.write_text("\n".join(json.dumps(row).replace(', "job": null', "") for row in rows))
        assert upturn(*command, "--file", questions, "--max-tokens", 9)[0] == 2
        assert upturn(*command, "--file", questions)[0] == 0
        assert len(list(map(json.loads, output.read_text().splitlines()))) == 6
        assert upturn(*command, "--file", other, "--overwrite")[0] == 0
        assert len(output.read_text().splitlines()) == 2


def test_half_a_character_is_refused_by_its_line(upturn, tiny_model, tmp_path):
    (file := tmp_path / "q.jsonl").write_text('{"question": "A?"}\n{"question": "\\ud83d?"}\n')
    status, _, errors = upturn("ask", "--file", file, "--model", tiny_model)
    assert status == 2 and "line 2" in errors
    assert upturn("ask", "\ud83d?", "--model", tiny_model, "--engine", "transformers")[0] == 2


def test_the_cache_is_shown_and_pruned_by_part(upturn, config):
    run(config)
    assert "| features | 0 |" not in upturn("cache")[1]
    pruned = upturn("cache", "--prune", "features", "--prune", "models")[1]
    assert "| features | 0 | 0.0 |" in pruned and "| generations | 0 |" not in pruned


def test_a_missing_extra_names_its_install_command(upturn, flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    status, _, errors = upturn("run", *flags, "--engine", "ray")
    assert status == 2 and "pip install 'upturn[ray] @ file://" in errors
