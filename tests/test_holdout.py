"""The holdout, and the threshold that follows it."""

import json
import signal
import sys
from functools import partial

import httpx
import psutil
import pytest
import tuning
from support.live import eventually, relaying, serving
from support.servers import real_server
from support.thinker import Thinker
from support.upstreams import Upstream
from test_relay import QUESTION, TOOLS, ask, post

from upturn import Corrector
from upturn.lab.questions.reading import read_questions
from upturn.server.holdout.ledger import Ledger
from upturn.strategies.thresholds import THRESHOLDS, TOLERANCE, Calibration
from upturn.strategies.watching import Watched

SAFE = Calibration().threshold(TOLERANCE)


def sure(**more):
    return Thinker(steps=30, sure_after=5, varied=True, in_segments=True, **more)


def holdout(client):
    return httpx.get(f"{client.url}/holdout").json()


def feed(ledger, count, changed_below=0, has_short_answer=True):
    changed = frozenset(each for each in THRESHOLDS if each < changed_below)
    saved = dict.fromkeys(THRESHOLDS, 10)
    watched = Watched(None, "finished", None, True, has_short_answer, changed, 100, saved)
    for _ in range(count):
        ledger.add_drawn(ledger.draw(1), watched, 100, 1)
    return ledger.tuner.threshold(TOLERANCE)


def test_the_threshold_falls_only_on_credible_evidence_never_past_its_floor_and_rises_again():
    ledger = Ledger(Calibration(), TOLERANCE)
    assert feed(ledger, 2000, has_short_answer=False) == feed(ledger, 50) == SAFE
    assert SAFE / 2 <= feed(ledger, 2000) < 0.6 * SAFE
    assert 10 <= feed(ledger, 10, changed_below=10) < 12
    assert feed(ledger, 10, changed_below=99) is None
    assert feed(ledger, 1000) < SAFE


def test_the_share_tapers_unless_it_is_set():
    ledger, shares = Ledger(Calibration(), TOLERANCE), []
    for count in (0, 100, 150, 5000):
        feed(ledger, count)
        shares.append(ledger.share(None))
    assert shares == [0.5, 0.5, 0.2, 0.05] and ledger.share(0) == 0


@pytest.mark.parametrize("place", ["own", "relay"])
def test_a_held_out_request_is_probed_and_finishes_and_the_figures_are_the_true_ones(
    place, model, tmp_path
):
    options = {"holdout": 0.5, "log_questions": tmp_path / "questions.jsonl"}
    with Upstream("vllm", sure()) as upstream:
        own = partial(Corrector.for_model, model, engine=sure())
        with (
            serving(own(), **options) if place == "own" else relaying(upstream, **options) as client
        ):
            told = [ask(client, f"What is {number} + 7?")[2] for number in range(10, 70)]
            ask(client, upturn={"enabled": False}), ask(client, upturn={"strategy": "vote"})
            ask(client, reasoning_effort="high", max_tokens=600)
            found, metrics = holdout(client), httpx.get(f"{client.url}/metrics").text
    held = [each for each in told if each["held_out"]]
    assert {(each["held_out"], each["reason"]) for each in told} == {
        (True, "finished"),
        (False, "sure"),
    }
    assert (found["holdout"]["requests"], found["strategy"]["requests"]) == (
        len(held),
        60 - len(held),
    )
    assert (found["requests"], found["rescued"], found["loops"]) == (63, 1, 0)
    full = held[0]["usage"]["generated_tokens"] - held[0]["usage"]["probe_tokens"]
    spent = sum(each["usage"]["generated_tokens"] for each in told)
    if place == "own":
        assert found["tokens_saved"]["mean"] == pytest.approx(1 - spent / (60 * full), abs=0.01)
    assert found["changed"]["mean"] == found["changed"]["low"] == 0 < found["changed"]["high"]
    assert f'estimate="mean",model="{found["model"]}"}} {found["tokens_saved"]["mean"]}' in metrics
    assert f'upturn_group_tokens_count{{group="holdout"}} {len(held)}.0' in metrics
    assert len(read_questions(str(options["log_questions"]), gold="optional").questions) == 61


class Misled(Thinker):
    """Its probes are sure of another answer than its reply gives."""

    def __init__(self):
        super().__init__(steps=30, sure_after=5, varied=True, ending="So the answer is {}1.")


def test_watching_never_stops_early_keeps_the_guards_and_says_what_would_have_happened():
    with Upstream("vllm", Misled()) as upstream, relaying(upstream, holdout=1) as client:
        assert holdout(client)["changed"] is None
        assert {ask(client)[2]["reason"] for _ in range(12)} == {"finished"}
        found = holdout(client)
        assert ask(client, max_tokens=600)[2]["reason"] == "budget"
        assert not ask(client, tools=TOOLS)[2]["held_out"]
    assert found["watching"] and found["changed"]["mean"] > 0 and found["threshold"] > 15
    assert found["curve"][0]["changed"] == 1 and found["curve"][0]["tokens_saved"] > 0.5


def test_other_strategies_are_compared_with_a_plain_response(model):
    corrector = Corrector.for_model(model, "confident_answer", engine=sure())
    with serving(corrector, holdout=0.5) as client:
        reasons = {ask(client)[2]["reason"] for _ in range(70)}
        found = holdout(client)
    assert reasons == {"confident", "holdout"} and found["difference"]["tokens"]["high"] < 0


def test_only_counts_are_kept_and_they_survive_a_kill(tmp_path):
    def started():
        command = [
            sys.executable,
            "-m",
            "upturn",
            "serve",
            "--engine",
            upstream.url,
            "--holdout",
            1,
        ]
        return real_server(command, tmp_path / "log")

    class Client:
        url = None

    with Upstream("vllm", Misled()) as upstream:
        with started() as Client.url:
            for _ in range(3):
                post(Client)
            before = holdout(Client)
            [file] = (tmp_path / "cache").rglob("*.*")
            eventually(lambda: json.loads(file.read_text())["requests"] == 3)
            [child] = [
                each for each in psutil.Process().children() if upstream.url in each.cmdline()
            ]
            child.send_signal(signal.SIGKILL)
        with started() as Client.url:
            assert holdout(Client) == before and before["threshold"] > SAFE
        assert QUESTION not in file.read_text() and file.stat().st_size < 5000
        file.write_text('{"format_version": 9}')
        with started() as Client.url:
            assert post(Client).is_success and holdout(Client)["requests"] == 1
    assert file.read_text() == '{"format_version": 9}'
    assert "Upgrade upturn" in (tmp_path / "log").read_text()


def test_on_published_traces_it_keeps_to_the_tolerance_and_follows_a_switch(shared):
    qwen, r1 = (tuning.Traffic(shared / f"data/traces/open_{n}.jsonl.gz") for n in ("qwen3", "r1"))
    steady, switched = (tuning.run(qwen, then, 10_000, seed=0) for then in (qwen, r1))
    assert steady["changed"] < TOLERANCE and steady["tokens_at_the_end"] < 0.75
    assert switched["threshold_then_changes"] < 1.5 * TOLERANCE
