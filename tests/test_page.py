"""The server's page in a real browser."""

import pytest
from support import thinker, tiny
from support.browser import ATTACK, needs_chromium, opened
from support.live import TricklingEngine, serving
from support.scripted import ScriptedEngine
from support.thinker import Thinker
from test_serve import is_ending, script

import upturn
from upturn import Corrector

pytestmark = needs_chromium
expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


def ask(page, question):
    page.fill("#question", question)
    page.click("#ask")


def test_the_threshold_changes_only_the_decision_and_a_cut_can_be_clicked(tiny_heads):
    engine = TricklingEngine(script)
    corrector = Corrector.from_pretrained(tiny_heads, engine=engine, store=False, threshold=0)
    with serving(corrector) as client, opened(client.url) as page:
        status, slider = page.locator("#status"), page.locator("#threshold")
        engine.paused = lambda prompt_ids, sent: sent == 10
        ask(page, "Steps?")
        expect(page.locator(".draft")).to_have_text("A </script")
        slider.fill("1")  # while the draft is written
        engine.paused = lambda *_: False
        expect(status).to_contain_text("1 became 2")
        assert page.locator("img").count() == 0 and ATTACK in page.inner_text(".first")
        corrected, requests = status.inner_text(), len(engine.requests)
        score = corrected.split("Gate score ")[1][:4]

        slider.fill("0")
        expect(status).to_have_text(f"Answer: 1. Gate score {score}. Kept, as the gate trusts it.")
        slider.fill("1")
        expect(status).to_have_text(corrected)
        assert len(engine.requests) == requests and page.locator(".first").count() == 1

        page.locator("button.boundary").nth(1).click()
        expect(page.locator("del.dropped")).to_have_text(["C.", "It is 1."])
        assert tiny.decode(engine.requests[-1].prompt_ids).count("B.\n\n<|im_end|>") == 1
        assert sum(not is_ending(request.prompt_ids) for request in engine.requests) == 1

        page.goto(f"{client.url}/health")
        page.go_back()
        expect(page.locator("#shown")).to_have_text(f"{float(slider.input_value()):.2f}")


def test_every_offered_action_works_and_the_values_stay(config):
    more = {"policy": "actions", "more_instructions": ["Resolve this again."], "threshold": 0}
    upturn.train({**config, **more}, engine=ScriptedEngine())
    engine = TricklingEngine(lambda *_: "One.\n\n" + "More and more. " * 30)
    corrector = Corrector.from_pretrained(config["output"], engine=engine, store=False)
    with serving(corrector) as client, opened(client.url) as page:
        ask(page, "Add 1 and 7.")
        expect(page.locator("#status")).to_contain_text("truncated by the budget")
        expect(page.locator(".first .stop")).to_have_count(1)
        values = page.locator("button.boundary").all_inner_texts()
        assert {each.split()[0] for each in values} >= {"restart", "force", "turn", "turn_2"}
        for index, label in enumerate(values):
            page.locator("button.boundary").nth(index).click()
            action = label.split()[0]
            expect(page.locator("#status")).to_contain_text(
                "no action promises" if action == "keep" else f"Corrected by {action} at"
            )
            shown = page.locator("button.boundary").all_inner_texts()
            assert [each.partition(" →")[0] for each in shown] == values


def test_a_server_that_stops_mid_answer_is_not_shown_as_a_result(tiny_model):
    engine = TricklingEngine(script)
    engine.paused = lambda _, sent: sent == 10
    corrector = Corrector.for_model(tiny_model, engine=engine, store=False)
    with serving(corrector) as client, opened(client.url) as page:
        ask(page, "Steps?")
        expect(page.locator(".draft")).to_have_text("A </script")
        for connection in list(client.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        expect(page.locator("#status.failed")).to_have_text(
            "The server stopped answering. The draft below is incomplete."
        )


def test_it_shows_probes_the_stop_candidates_formulas_the_effort_and_the_holdout(tmp_path):
    model = tiny.save_model(tmp_path, tokenizer=thinker.TOKENIZER, max_position_embeddings=8192)
    engine = Thinker(in_segments=True, ending="So $\\boxed{{{}}}$.")
    corrector = Corrector.for_model(model, engine=engine, store=False)
    with serving(corrector, holdout=1e-12) as client, opened(client.url) as page:
        ask(page, "What is 35 + 7?")
        expect(page.locator("#status")).to_contain_text("Answer: 42. Stopped after")
        assert page.locator("summary").all_inner_texts()[1].startswith("2. The model's reply: 42")
        expect(page.locator(".probe").last).to_contain_text("42, 100.0% sure")
        expect(page.locator(".stop").first).to_have_text("stopped early here")
        expect(page.locator(".ending math mn")).to_have_text("42")
        expect(page.locator("#proof tr").nth(1).locator("td").nth(1)).to_have_text("1")
        page.select_option("#effort", "high")
        expect(page.locator("#status")).to_contain_text("Answer: 42")
        expect(page.locator("#proof tr").nth(1).locator("td").nth(1)).to_have_text("2")
        assert page.locator(".candidate").count() == 1


def test_markup_inside_a_formula_stays_text(tiny_model):
    reply = r"$\text{<img src=x>} \href{javascript:x}{\frac{1}{2}}$ costs $3 or $4. $\frac{$"
    corrector = Corrector.for_model(tiny_model, engine=TricklingEngine(lambda *_: reply))
    with serving(corrector) as client, opened(client.url) as page:
        ask(page, "Hello")
        expect(page.locator("math mfrac").first).to_be_visible()
        assert page.locator("img, [href]").count() == 0
        assert "costs $3 or $4." in page.inner_text(".candidate")
