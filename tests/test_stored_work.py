"""Under default settings, nothing is lost, leaked or stale."""

import json

import pytest
from support.live import eventually
from support.scripted import ScriptedEngine, sums
from support.servers import Double
from support.thinker import Thinker
from test_workflow import write_rows

import upturn
from upturn import Corrector, EngineError
from upturn.core.files import cache_path
from upturn.core.parallel import parallel_map
from upturn.lab.answer_file import AnswerFile
from upturn.lab.report.publishing import publish
from upturn.server.question_log import QuestionLog


def test_a_second_writer_of_answers_is_refused_and_nothing_is_lost(
    upturn_command, tiny_model, tmp_path
):
    first = AnswerFile(output := tmp_path / "answers.jsonl", ["Why?"], overwrite=False)
    first.append({"question": "Why?", "text": "So."})
    status, _, errors = upturn_command(
        "ask", "Why?", "--model", tiny_model, "--output", output, "--overwrite"
    )
    assert status == 2 and "Another command is writing" in errors and "So." in output.read_text()


@pytest.mark.parametrize("last", ['{"question":"Mine"}', '{"question": "Half'])
def test_the_log_of_questions_keeps_a_last_line_with_no_newline(tmp_path, last):
    (path := tmp_path / "log.jsonl").write_text(last)
    QuestionLog(path).add("New")
    assert path.read_text().splitlines() == [last, '{"question": "New"}']


def test_responses_are_kept_only_if_asked_for_and_then_privately(tiny_model):
    for store in ({}, {"store": True}):
        with Corrector.for_model(tiny_model, engine=ScriptedEngine(), **store) as corrector:
            corrector.ask("Add 1 and 7.")
            modes = {file.stat().st_mode & 0o777 for file in cache_path().glob("store.sqlite*")}
        assert modes == ({0o600} if store else set())


def test_a_published_run_holds_no_text_whatever_its_settings(model, tmp_path):
    (own := tmp_path / "mine.py").write_text(
        "from upturn import Decision\n"
        "def telling(episode):\n"
        "    return Decision(trace := episode.draft().finish(), trace.text)\n"
    )
    (data := tmp_path / "rows.csv").write_text('question,answer\nSecret 1,"secret"\nSecret 2,"7,5"')
    settings = {"model": model, "test_data": data, "output": tmp_path / "run", "extractor": "whole"}
    settings |= {"prompt_suffix": " secret", "template_options": {"motto": "secret"}}
    settings |= {"strategies": ["auto", "confident_answer", f"{own}:telling"]}
    ran = upturn.evaluate(settings, engine=Thinker(ending="A secret {}."))
    publish(tmp_path / "run", tmp_path / "public")
    for file in (tmp_path / "public").iterdir():
        assert not any(
            word in file.read_text().lower() for word in ("secret", "7,5", str(tmp_path))
        )
    assert (
        json.loads((tmp_path / "public/result.json").read_text())["strategies"]["auto"]
        == ran["strategies"]["auto"]
    )


def test_only_resumed_work_trusts_a_servers_unseen_weights(tiny_model, tmp_path):
    def is_generated(work, *arguments, **settings):
        before = len(server.bodies)
        work(*arguments, **settings)
        return len(server.bodies) > before

    def ask(**settings):
        with Corrector.for_model(tiny_model, engine=server.url, store=True, **settings) as opened:
            opened.ask("Add 1 and 7.")

    def evaluate(name):
        (tmp_path / name / "result.json").unlink(missing_ok=True)
        upturn.evaluate({**settings, "engine": server.url, "output": tmp_path / name})

    settings = {"model": tiny_model, "test_data": write_rows(tmp_path / "a.jsonl", sums(2))}
    with Double("vllm", ScriptedEngine()) as server:
        assert is_generated(ask) and is_generated(ask)
        assert [is_generated(ask, engine_tag=tag) for tag in "aab"] == [True, False, True]
        assert [is_generated(evaluate, name) for name in "aab"] == [True, False, True]


def test_a_sample_that_goes_on_under_a_longer_budget_is_the_unbroken_one(tiny_model):
    def ids(max_tokens, store):
        settings = {"engine": "transformers", "max_tokens": max_tokens, "store": store}
        with Corrector.for_model(tiny_model, "single", **settings) as corrector:
            return corrector.ask("Why?").original_ids

    assert ids(4, True) == ids(16, False)[:4] and ids(16, True) == ids(16, False)


class Dying(Thinker):
    def submit(self, request, listener):
        def until_700(chunk):
            listener(chunk if self.produced <= 700 else EngineError("It was killed."))

        return super().submit(request, until_700)


def test_a_running_trace_loses_only_its_last_stretch(model):
    with (
        Corrector.for_model(model, "single", engine=Dying(chunk=1), store=True) as corrector,
        pytest.raises(EngineError),
    ):
        corrector.ask("What is 35 + 7?")
    with Corrector.for_model(
        model, "single", engine=(engine := Thinker()), store=True
    ) as corrector:
        response = corrector.ask("What is 35 + 7?")
    assert response.answer == "42" and response.usage.generated_tokens - engine.produced > 700 - 64


def test_a_slow_item_keeps_no_other_from_starting():
    done = []

    def work(item):
        if not item:
            eventually(lambda: len(done) == 40)
        done.append(item)
        return item

    assert list(parallel_map(work, range(41), in_flight=4)) == list(range(41)) and done[-1] == 0
