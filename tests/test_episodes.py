"""What a strategy may rely on, on every kind of episode. All hold one scripted model's traces."""

from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
from support.live import relaying
from support.thinker import Thinker
from support.upstreams import KINDS, Upstream
from test_relay import post

from upturn import Corrector, Decision, InputError
from upturn.answers.verify import Verifier
from upturn.lab.questions.reading import Question
from upturn.lab.replay.episode import RecordedEpisode
from upturn.lab.replay.recording import Recording
from upturn.strategies.choose import Choice

QUESTION, RIGHT, BUDGET = "What is 35 + 7?", "42", 4000
WHOLE = 40 * 41  # tokens of thinking, about


def scripted():
    return Thinker(steps=40, sure_after=12, varied=True, in_segments=True)


@contextmanager
def over_token_ids(model):
    with Corrector.for_model(model, engine=scripted(), store=False, max_tokens=BUDGET) as opened:
        prompt = opened.backend.reasoner.prompt(QUESTION)
        yield lambda strategy: opened.episode(prompt).run(strategy)


@contextmanager
def over_a_table(model):
    with Corrector.for_model(model, engine=scripted(), store=False, max_tokens=BUDGET) as opened:
        [row] = Recording(opened.backend, [Question(QUESTION, RIGHT)], 4, 1, 160).rows(Verifier())
    yield lambda strategy: RecordedEpisode(row, range(4), [0], BUDGET).run(strategy)


def over_chat(kind):
    @contextmanager
    def opened(_):
        with Upstream(kind, scripted(), "inline") as upstream, relaying(upstream) as client:
            yield partial(run_on, client)

    def run_on(client, strategy):
        outcome = Future()

        def noted(episode):
            try:
                outcome.set_result(episode.run(strategy))
            except BaseException as error:
                outcome.set_exception(error)
            return outcome.result()

        relay = client.service.relay
        client.service.relay = replace(relay, policy=replace(relay.policy, strategy=noted))
        post(client, QUESTION, max_tokens=BUDGET)
        return outcome.result(0)

    return pytest.param(opened, id=f"over_{kind}")


@pytest.fixture(scope="module", params=[over_token_ids, over_a_table, *map(over_chat, KINDS)])
def run(request, model):
    with request.param(model) as run:
        yield run


@pytest.fixture
def within(run):
    """Runs a test's steps as a strategy."""

    def run_steps(steps):
        run(lambda episode: steps(episode) or Decision(episode.draft(thinking=False).finish()))

    return run_steps


def test_a_finished_trace_has_its_answer_and_is_counted_once(within):
    @within
    def _(episode):
        writing = episode.draft()
        trace = writing.finish()
        assert (trace.ending, trace.answer, trace.thinks) == ("finished", RIGHT, True)
        assert writing.finish() is trace is writing.stop() is episode.answered(trace)
        assert WHOLE < trace.tokens == episode.spent < episode.budget == BUDGET


def test_with_thinking_off_it_answers_at_once_and_can_be_checked(within):
    @within
    def _(episode):
        writing = episode.draft(thinking=False)
        assert writing.think_to(1, BUDGET) is None
        trace = writing.finish()
        assert (trace.answer, trace.thinks) == (RIGHT, False) and trace.tokens < 30
        assert episode.check(trace) == pytest.approx(0.99)
        return Decision(trace)


def test_checkpoints_rise_have_no_answer_and_end_with_the_thinking(within):
    @within
    def _(episode):
        writing = episode.draft()
        traces = list(writing.checkpoints(160))
        assert len(traces) == WHOLE // 160
        for count, trace in enumerate(traces, 1):
            assert 160 * (count - 1) < trace.tokens <= 160 * count
            assert (trace.ending, trace.answer) == ("stopped", None)
        assert writing.finish().answer == RIGHT


def test_a_closed_probe_is_charged_can_be_returned_and_leaves_the_trace_alone(within):
    @within
    def _(episode):
        unprobed, writing = episode.draft().finish(), episode.draft()
        probes = [episode.probe(trace) for trace in writing.checkpoints(160)]
        early, late = probes[0], probes[-1]
        assert early.answer != late.answer == RIGHT and early.confidence < 0.5 < late.confidence
        assert (late.trace.ending, late.trace.answer) == ("forced", RIGHT)
        whole = writing.finish()
        assert whole.answer == RIGHT and abs(whole.tokens - unprobed.tokens) < 5
        assert episode.spent == unprobed.tokens + whole.tokens + sum(p.tokens for p in probes)


def test_an_open_probe_says_whether_the_model_closes_and_a_reply_follows_one_that_does(within):
    @within
    def _(episode):
        writing = episode.draft()
        early = episode.open_probe(trace := writing.think_to(400, BUDGET))
        assert 400 <= trace.tokens < 450 and early.closes is False
        late = episode.open_probe(writing.think_to(700, BUDGET))
        assert (late.closes, late.answer) == (True, RIGHT) and late.confidence > 0.99
        reply = episode.reply_after(late)
        assert (reply.ending, reply.answer) == ("finished", RIGHT) and episode.spent < WHOLE


def test_thinking_is_cut_off_within_its_room_and_can_be_wound_up(within):
    @within
    def _(episode):
        writing = episode.draft()
        while (trace := writing.think_to(writing.tokens + 400, 1000)).ending != "cut_off":
            pass
        assert 800 < trace.tokens <= 1000 and not trace.loops
        assert episode.wind_up(trace).answer == RIGHT and episode.spent < 1100


def test_a_stopped_writing_costs_what_was_read(within):
    @within
    def _(episode):
        writing = episode.draft()
        next(writing.checkpoints(160))
        assert writing.stop().ending == "stopped" and episode.spent == writing.tokens <= 160
        assert not list(writing.checkpoints(160))


def test_no_answer_equals_nothing(within):
    @within
    def _(episode):
        assert episode.same(RIGHT, RIGHT) and episode.can_draft()
        assert not (episode.same(None, None) or episode.same(RIGHT, "41"))


@pytest.mark.parametrize(
    ("name", "reason"),
    {
        "auto": "sure",
        "single": None,
        "force": "finished",
        "thinking_off": "finished",
        "confident_answer": "confident",
        "stable_answer": "stable",
        "vote": "voted",
        "adaptive_vote": "agreed",
    }.items(),
)
def test_every_built_in_strategy_decides_alike(run, name, reason):
    decision = run(Choice.of(name).make({"probe_every": 160}))
    assert (decision.trace.answer, decision.reason) == (RIGHT, reason)


def test_what_is_no_decision_is_refused(run):
    with pytest.raises(InputError, match="Decision of a trace"):
        run(lambda episode: RIGHT)
