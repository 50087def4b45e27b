import textwrap
from contextlib import closing
from typing import Any

from rich.console import Console

from upturn.answers.verify import Verifier
from upturn.cli import options
from upturn.cli.answers import account, answer, open_corrector, verdict
from upturn.cli.settings import settings_of
from upturn.core.episode import Decision, Episode, revises
from upturn.core.markdown import table
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.core.response import Response
from upturn.corrector.corrector import Corrector
from upturn.strategies.single import Single

# Written for this project, with their answers.
QUESTIONS = {
    "A library van leaves with 85 books. It lends 23 at its first stop and takes back 9. At the "
    "second stop it lends twice as many as it took back at the first. How many books are in the "
    "van now?": "53",
    "A potter makes 14 mugs a day for 5 days. One mug in seven cracks in the kiln. She sells the "
    "rest for $6 each. How much does she earn?": "360",
    "A ferry ticket costs $12 for an adult and half that for a child. A group of 3 adults and 5 "
    "children pays with a $100 note. How much change do they get?": "34",
    "A rain barrel holds 240 litres and is one quarter full. A storm adds 15 litres an hour for 6 "
    "hours. How many more litres would fill the barrel?": "90",
}


@options.taking(*options.ANSWERING, "seed")
def demo(**flags: Any) -> None:
    """Answer four built-in questions, showing what the strategy does.

    With --model it shows auto beside one plain response. With no flags, the paper's method.
    """
    settings = settings_of(flags)
    paper = {} if settings.keys() & {"heads", "model", "strategy"} else {"heads": "default"}
    with open_corrector(**settings, **paper) as corrector:
        if corrector.name == "auto":
            _compare_with_single(corrector)
            return
        responses = dict(zip(QUESTIONS, answer(corrector, list(QUESTIONS)), strict=True))
    for question, response in responses.items():
        _show(corrector, question, response)
    cuttable = [
        question
        for question, response in responses.items()
        if any(option["action"] == "turn" for option in response.options)
    ]
    took_a_turn = any(tried.turn_ids for each in responses.values() for tried in each.rounds)
    if cuttable and "threshold" not in settings and not took_a_turn:
        heads = settings.get("heads", "paper")
        print(f"None took a new turn. The least trusted, with --heads {heads} --threshold 1:\n")
        question = min(cuttable, key=lambda question: responses[question].gate_score or 0)
        settings |= {"heads": heads, "threshold": 1}
        with open_corrector(**settings) as doubter:
            _show(doubter, question, *answer(doubter, [question]))


def _compare_with_single(corrector: Corrector) -> None:
    questions = list(QUESTIONS)
    turning = corrector.but(strategy=_turn_at_first_checkpoint, name="turn")
    jobs = [
        (each, q)
        for each in (corrector.but(strategy=Single(), name="single"), corrector)
        for q in questions
    ]
    jobs.append((turning, questions[-1]))
    most = sum(each.most_traces for each, _ in jobs)
    with stage("Answering", most, corrector.backend.meter, at_most=True):
        *responses, turned = parallel_map(lambda job: job[0].ask(job[1]), jobs)
    plain, ours = responses[: len(questions)], responses[len(questions) :]
    for question, response in zip(questions, ours, strict=True):
        _show(corrector, question, response)
    print("The last question again, with the paper's turn inserted early in its thinking:\n")
    _show(turning, questions[-1], turned)

    rows = [
        [str(number), *(cell for r in pair for cell in (_graded(r.answer, gold), _tokens([r])))]
        for number, (gold, *pair) in enumerate(zip(QUESTIONS.values(), plain, ours, strict=True), 1)
    ]
    total = ["All", "", _tokens(plain), "", _tokens(ours)]
    print(table(["Question", "single", "Tokens", "auto", "Tokens"], [*rows, total]))


def _turn_at_first_checkpoint(episode: Episode) -> Decision:
    writing = episode.draft()
    trace = next(writing.checkpoints(), None) or writing.finish()
    writing.stop()
    ending = episode.insert_turn(trace).finish()
    return Decision(ending, "finished" if ending.ending == "finished" else "budget")


def _tokens(responses: list[Response]) -> str:
    return f"{sum(response.usage.generated_tokens for response in responses):,}"


def _graded(text: str | None, gold: str) -> str:
    with closing(Verifier()) as verify:
        return f"{text or 'none'} ({'right' if verify(text, gold) else 'wrong'})"


def _show(corrector: Corrector, question: str, response: Response) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    gold = QUESTIONS[question]

    def passage(label: str, text: str, style: str = "") -> None:
        if text:
            console.print(f"  {label}", style="bold")
            console.print(textwrap.indent(text.strip("\n"), "    "), style=style)

    console.print(textwrap.fill(question, 96), style="bold cyan")
    if is_revision := revises(strategy := corrector.strategy):
        first = _graded(response.original_answer, gold)
        console.print(f"  First answer: {first}. {verdict(response, strategy)}")
    rounds = response.rounds if is_revision or corrector.name == "turn" else []
    if not rounds:
        passage("Response", response.text)
    for tried in rounds:
        passage("Kept", tried.kept_text)
        passage("Dropped" if tried.accepted else "Doubted, but kept", tried.dropped_text, "red")
        passage("Inserted", tried.turn_text and repr(tried.turn_text), "yellow")
        label = "New ending" if tried.accepted else "New ending, rejected by the gate"
        passage(label, tried.suffix_text, "green")
    if not is_revision:
        passage("How it went", "\n".join(account(response, strategy)))
    console.print(f"  Answer: {_graded(response.answer, gold)}. Expected: {gold}.\n")
