"""`report.html` in a real browser."""

import gzip
import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from support import thinker, tiny
from support.browser import ATTACK, needs_chromium, opened
from support.scripted import ScriptedEngine, one_cut_rescues, sums
from support.thinker import Thinker
from test_workflow import lines, run, write_rows

import upturn
from upturn.lab.report import html
from upturn.lab.report.publishing import publish
from upturn.lab.report.rebuild import rebuild

pytestmark = needs_chromium

LEFT_EDGES = """parent => [...parent.childNodes].map(node => {
    const range = new Range();
    range.selectNode(node);
    return range.getBoundingClientRect().x;
})"""


def report(folder, **options):
    return opened((Path(folder) / "report.html").as_uri(), **options)


def test_the_page_shows_plots_and_searchable_traces_and_runs_no_users_markup(config, tmp_path):
    rows = [{**row, "question": row["question"] + ATTACK} for row in sums(40)]
    engine = ScriptedEngine(
        lambda prompt, rng: one_cut_rescues(prompt, rng).replace("Read", "🦆<b>")
    )
    data = write_rows(tmp_path / "odd.jsonl", rows)
    run(config, engine, data=data, threshold=1, controls=["majority", "restart"], seeds=[1, 2])

    with report(config["output"]) as page:
        assert "means over the seeds 1, 2" in page.inner_text(".verdict")
        assert page.locator("figure svg").count() == 6
        assert page.locator(".trace").count() == 8
        assert page.locator("img, .trace b").count() == 0
        first = page.locator(".trace").first
        assert ATTACK in first.locator(".question").inner_text()
        assert first.locator(".boundary").count() == 4
        assert first.locator(".boundary.chosen:has(+ .dropped)").inner_text().endswith("ending 1")
        assert first.locator("summary").last.inner_text().startswith("Ending 1, after turn")
        assert first.locator(".dropped").last.inner_text().startswith("The answer is")
        assert "Resolve this concisely." in first.locator(".inserted").inner_text()

        number = int(re.search(r"\d+", first.locator(".question").inner_text())[0])
        page.fill("#search", f"{number + 7} ADD {number}")
        page.select_option("#strategy", "base")
        page.select_option("#seed", "2")
        shown = page.locator(".trace").all_inner_texts()
        assert 4 <= len(shown) < 16 and page.locator(".inserted").count() == 0
        page.goto("about:blank")
        page.go_back()
        assert (page.input_value("#strategy"), page.input_value("#seed")) == ("base", "2")
        assert page.locator(".trace").all_inner_texts() == shown


def test_the_first_screen_says_what_to_run_and_its_plot_agrees_with_its_table(tmp_path):
    # Publishing rebuilds its source's reports, and these are tracked files.
    source = shutil.copytree(Path(__file__).parents[1] / "results/gsm8k-test", tmp_path / "source")
    publish(source, tmp_path / "copy")
    strategies = json.loads((tmp_path / "copy/result.json").read_text())["strategies"]
    with report(tmp_path / "copy", viewport={"width": 1280, "height": 900}) as page:
        assert "SmolLM2-1.7B-Instruct on" in page.inner_text("h1")
        verdict = page.inner_text(".verdict")
        assert verdict.startswith("upturn_best scored 49.8% on 329 tokens an answer")
        assert "Clearly more accurate than upturn_best: majority" in verdict and "in 100" in verdict
        assert "base: one plain response" in page.inner_text(".names")
        plot = page.locator("figure").first
        assert plot.bounding_box()["y"] < 900
        labels = [
            t.partition(". ")[2] for t in plot.locator("text").all_text_contents() if ". " in t
        ]
        assert {"inline (48 questions)", "majority@2"} <= {*labels}
        accuracies = [
            strategies[n]["accuracy"] for n, *_ in map(str.split, labels) if n in strategies
        ]
        assert len(accuracies) == len(strategies) and accuracies == sorted(accuracies, reverse=True)


@pytest.fixture
def long_run(tmp_path):
    model = tiny.save_model(
        tmp_path / "private/model", tokenizer=thinker.TOKENIZER, max_position_embeddings=8192
    )
    rows = [{"question": f"מהו הסכום $x = {n} + 7$ בדיוק?", "answer": n + 7} for n in range(3)]
    config = {"model": model, "test_data": write_rows(tmp_path / "private/rows.jsonl", rows)}
    config |= {"strategies": ["confident_answer"], "output": tmp_path / "run", "max_tokens": 3072}
    upturn.evaluate(config, engine=Thinker(steps=99, sure_after=40, in_segments=True))
    return tmp_path / "run"


def test_a_long_trace_is_collapsed_and_shows_its_probes_and_its_stop(long_run, monkeypatch):
    with report(long_run) as page:
        first = page.locator(".trace").first
        assert first.bounding_box()["height"] < 800
        assert first.locator(".probe").count() == 11
        assert first.locator(".stop").inner_text() == "stopped early here"
        box, mark = (first.locator(each).first.bounding_box() for each in (".passage", ".stop"))
        assert box["y"] < mark["y"] < box["y"] + box["height"]
        page.select_option("#strategy", "base")
        assert "truncated" in first.locator("summary").inner_text()
    monkeypatch.setattr(html, "MAX_TRACE_CHARS", 10)
    rebuild(long_run)
    with report(long_run) as page:
        assert "of all 18 responses is left out" in page.inner_text("body")
        page.fill("#search", "2 + 7")
        assert page.locator(".trace").count() >= 2


def test_a_checked_draft_shows_how_sure_the_yes_was(tmp_path):
    model = tiny.save_model(
        tmp_path / "model", tokenizer=thinker.TOKENIZER, max_position_embeddings=8192
    )
    (own := tmp_path / "mine.py").write_text(
        "from upturn import Decision\n"
        "def checked(episode):\n"
        "    quick = episode.draft(thinking=False).finish()\n"
        "    return Decision(quick, confidence=episode.check(quick))\n"
    )
    config = {"model": model, "strategies": [f"{own}:checked"], "output": tmp_path / "run"}
    upturn.evaluate(
        {**config, "test_data": write_rows(tmp_path / "rows.jsonl", sums(1))}, engine=Thinker()
    )
    with report(tmp_path / "run") as page:
        assert "asked if right: 99.0% yes" in page.locator(".trace summary").first.inner_text()


def test_it_reads_right_to_left_on_a_phone_in_the_dark(long_run):
    with report(long_run, viewport={"width": 375, "height": 700}, color_scheme="dark") as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        plots = [plot.bounding_box() for plot in page.locator("figure svg").all()]
        assert plots and all(box["x"] + box["width"] <= 375 for box in plots)
        background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        assert max(map(int, re.findall(r"\d+", background))) < 64
        rights = page.locator("td:visible, .verdict p").evaluate_all(
            "nodes => nodes.map(node => node.getBoundingClientRect().x + node.scrollWidth)"
        )
        assert len(rights) > 20 and max(rights) <= 375
        page.set_viewport_size({"width": 1000, "height": 700})
        lefts = page.locator(".question").first.evaluate(LEFT_EDGES)
        assert len(lefts) == 3 and lefts == sorted(lefts, reverse=True)


def test_a_published_run_holds_no_path_and_no_text(long_run, tmp_path):
    publish(long_run, tmp_path / "public")
    for file in (tmp_path / "public").iterdir():
        assert str(tmp_path) not in file.read_text() and "once more" not in file.read_text()


class Recorded(Thinker):
    """It thinks as real models did, and errs on half of its samples."""

    def __init__(self, texts):
        super().__init__(wrong=0.5, in_segments=True)
        self.texts, self.one_at_a_time = texts, threading.Lock()

    def reply(self, request, sample):
        self.text = self.texts[int(re.search(r"\d+", thinker.decode(request.prompt_ids))[0])]
        return super().reply(request, sample)

    def thinking(self):
        return self.text

    def submit(self, request, listener):
        with self.one_at_a_time:
            return super().submit(request, listener)


def test_on_real_thinking_search_and_filters_agree_with_the_records(shared, model, tmp_path):
    with gzip.open(shared / "data/traces/finished_texts.jsonl.gz") as file:
        thoughts = [json.loads(line)["response"] for line in itertools.islice(file, 0, 400, 50)]
    texts = [each.removeprefix("<think>\n").partition("</think>")[0] for each in thoughts]
    texts = [text[: 300 + 200 * place] for place, text in enumerate(texts)]
    config = {
        "model": model,
        "test_data": write_rows(tmp_path / "rows.jsonl", sums(8)),
        "max_tokens": 1200,
    }
    config |= {
        "strategies": ["force", "vote", "auto"],
        "controls": ["forced"],
        "output": tmp_path / "run",
    }
    upturn.evaluate(config, engine=Recorded(texts))
    records = lines(tmp_path / "run/records.jsonl")
    word = max(re.findall(r"[a-z]+", texts[-1][:400]), key=len)
    filters = {
        "corrected": lambda r: r["corrected"],
        "fixed": lambda r: r["correct"] and not r["original_correct"],
        "broken": lambda r: r["original_correct"] and not r["correct"],
        "wrong": lambda r: not r["correct"],
    }

    def count():
        return int(re.search(r"of (\d+)", page.inner_text("#count"))[1])

    with report(tmp_path / "run", viewport={"width": 390, "height": 800}) as page:
        for name in ("force", "vote", "auto", "forced"):
            own = [record for record in records if record["strategy"] == name]
            page.select_option("#strategy", name)
            for outcome, keeps in filters.items():
                page.select_option("#outcome", outcome)
                assert count() == sum(map(keeps, own))
            page.select_option("#outcome", "all")
            assert any(map(filters["corrected"], own))
            assert not re.search("gate score|heads", page.inner_text("body"))
            page.fill("#search", word)
            assert 0 < count() == sum(word in json.dumps(record).lower() for record in own)
            page.fill("#search", "")


def test_a_verdict_claims_nothing_where_all_are_wrong(model, tmp_path):
    rows = [{"question": "Add 1 and 7.", "answer": "\\frac{1}"}]
    config = {"model": model, "test_data": write_rows(tmp_path / "rows.jsonl", rows)}
    upturn.evaluate(
        {**config, "strategies": ["force", "auto"], "output": tmp_path}, engine=Thinker()
    )
    with report(tmp_path) as page:
        assert "No answer was graded right" in page.inner_text(".verdict")
        assert "accurate" not in page.inner_text(".verdict")
        assert "(no verdict)" in page.locator(".trace").first.inner_text()
        assert not re.search(
            r"[-−]\d", " ".join(page.locator("figure").first.locator("text").all_text_contents())
        )
