"""The server's page in a real browser."""

import re

import httpx
import pytest
from support import tiny
from support.browser import ATTACK, needs_chromium, opened
from support.live import TricklingEngine, relaying, serving
from support.scripted import ScriptedEngine
from support.thinker import Thinker
from support.upstreams import Upstream
from test_relay import post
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
    corrector = Corrector.from_pretrained(tiny_heads, engine=engine, threshold=0, short_answer=True)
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
        expect(status).to_have_text(
            f"Answer: 1. Gate score {score}. Kept, as its score is not below the threshold."
        )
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
    corrector = Corrector.from_pretrained(config["output"], engine=engine)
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
        client.drop_connections()
        expect(page.locator("#status.failed")).to_have_text(
            "The server stopped answering. The draft below is incomplete."
        )


def thinking():
    return Thinker(varied=True, in_segments=True, ending="So $\\boxed{{{}}}$.")


@pytest.mark.parametrize("place", ["own", "relay"])
def test_it_shows_the_thinking_its_probes_its_end_and_the_reply(model, place):
    with (
        Upstream("vllm", thinking()) as upstream,
        serving(Corrector.for_model(model, engine=thinking()))
        if place == "own"
        else relaying(upstream) as client,
        opened(client.url) as page,
    ):
        expect(page.locator("#summary")).to_have_text("No request has been answered yet.")
        ask(page, "What is 35 + 7?")
        expect(page.locator("#status")).to_contain_text("the model was sure of its answer")
        assert page.locator("summary").all_inner_texts()[1].startswith("2. The model's reply: 42")
        expect(page.locator(".candidate").first).to_contain_text("Let me go over that 0001 more")
        expect(page.locator(".probe").last).to_contain_text("42, 100.0% sure")
        expect(page.locator(".stop").first).to_have_text("stopped early here")
        expect(page.locator(".ending math mn")).to_have_text("42")
        expect(page.locator("#summary")).to_contain_text("Over 1 request, upturn rescued 0 replies")
        assert not page.locator("#threshold, button.boundary").count()
        assert "gate" not in page.inner_text("body") and "being written" not in page.inner_text(
            "body"
        )
        page.fill("#question", "What is 1 + 7?")
        page.select_option("#effort", "high")
        expect(page.locator("#status")).to_contain_text("Answer: 8")
        assert page.locator(".candidate").count() == 1


def test_the_dashboard_on_a_phone_in_the_dark():
    phone = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"}
    model = Thinker(steps=30, varied=True)
    with Upstream("vllm", model) as upstream, relaying(upstream, holdout=1) as client:
        post(client)
        with opened(client.url, **phone) as page:
            expect(page.locator("#summary")).to_contain_text("too few requests")
            expect(page.locator("#chart")).to_be_hidden()
            for _ in range(11):
                post(client)
            ask(page, "What is 35 + 7?")
            expect(page.locator("#status")).to_contain_text("It was held out")
            saved = httpx.get(f"{client.url}/holdout").json()["tokens_saved"]["mean"]
            expect(page.locator("#summary")).to_contain_text(
                f"Over 13 requests, upturn only watched, and would have saved {saved:.0%}"
            )
            assert "changed 0.0% of the answers (0.0% to " in page.inner_text("#summary")
            expect(page.locator("#chart circle.now")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 390
            background = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
            assert max(map(int, re.findall(r"\d+", background))) < 64


def test_it_says_what_the_upstream_cannot_do_and_that_a_key_is_wrong():
    with (
        Upstream("vllm", Thinker(logprobs=False)) as upstream,
        relaying(upstream, api_key="schlüssel") as client,
        opened(client.url) as page,
    ):
        expect(page.locator("#summary")).to_contain_text("Enter the API key")
        page.fill("#key", "ключ")
        ask(page, "Hello")
        expect(page.locator("#status")).to_have_text("The key is wrong.")
        page.fill("#key", "schlüssel")
        page.locator("#key").blur()
        expect(page.locator("#details")).to_contain_text("gives no log-probabilities")


def test_with_heads_chat_is_left_alone_and_a_draft_outlives_the_server(tiny_heads):
    corrector = Corrector.from_pretrained(tiny_heads, engine=TricklingEngine(script), threshold=0)
    with serving(corrector, holdout=1e-12) as client, opened(client.url) as page:
        page.locator("#threshold").fill("1")
        ask(page, "Tell me about the Apollo 11 mission.")
        expect(page.locator("#status")).to_contain_text("No short answer.")
        assert not page.locator("del").count()
        page.locator("#threshold").fill("0")
        ask(page, "Steps: what is 1 + 2?")
        expect(page.locator("#status")).to_contain_text("Kept")
        assert httpx.get(f"{client.url}/holdout").json()["strategy"]["requests"] == 1
        client.stop(), client.thread.join()
        page.locator("button.boundary").first.click()
        expect(page.locator("#status.failed")).to_have_text("The server stopped answering.")
        page.locator("#threshold").fill("1")
        expect(page.locator(".first")).to_contain_text("It is 1.")


def test_every_character_is_shown(tiny_model):
    reply = r"So \boxed{50%}. He pays $12 and she pays 6$ more."
    corrector = Corrector.for_model(tiny_model, engine=TricklingEngine(lambda *_: reply))
    with serving(corrector) as client, opened(client.url) as page:
        ask(page, "Hello")
        expect(page.locator(".candidate math")).to_have_text("50%")
        assert "He pays $12 and she pays 6$ more." in page.inner_text(".candidate")


def test_markup_inside_a_formula_stays_text(tiny_model):
    reply = r"$\text{<img src=x>} \href{javascript:x}{\frac{1}{2}}$ costs $3 or $4. $\frac{$"
    corrector = Corrector.for_model(tiny_model, engine=TricklingEngine(lambda *_: reply))
    with serving(corrector) as client, opened(client.url) as page:
        ask(page, "Hello")
        expect(page.locator("math mfrac").first).to_be_visible()
        assert page.locator("img, [href]").count() == 0
        assert "costs $3 or $4." in page.inner_text(".candidate")
