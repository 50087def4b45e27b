import textwrap
from contextlib import closing
from typing import Any

from rich.console import Console

from upturn.cli import options
from upturn.cli.answers import account, answer, open_corrector, verdict
from upturn.response import Response
from upturn.tasks.verify import Verifier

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


def demo(
    heads: options.Heads = None,
    model: options.Model = None,
    engine: options.Engine = None,
    served_model: options.ServedModel = None,
    engine_tag: options.EngineTag = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = None,
    max_tokens: options.MaxTokens = None,
    threshold: options.Threshold = None,
    thinking: options.Thinking = None,
    strategy: options.Strategy = None,
    effort: options.Effort = None,
    token_price: options.TokenPrice = None,
    samples: options.Samples = None,
    min_confidence: options.MinConfidence = None,
    probe_every: options.ProbeEvery = None,
    probe_cue: options.ProbeCue = None,
    agreeing_probes: options.AgreeingProbes = None,
    short_answer: options.ShortAnswer = None,
    seed: options.SamplingSeed = None,
) -> None:
    """Answer four built-in questions, showing what the strategy does."""
    flags = dict(locals())
    responses = dict(zip(QUESTIONS, _answers(list(QUESTIONS), flags), strict=True))
    for question, response in responses.items():
        _show(question, response)
    cuttable = [
        question
        for question, response in responses.items()
        if any(option["action"] == "turn" for option in response.options)
    ]
    took_a_turn = any(tried.turn_ids for each in responses.values() for tried in each.rounds)
    if cuttable and threshold is None and not took_a_turn:
        heads = heads or "paper"
        print(f"None took a new turn. The least trusted, with --heads {heads} --threshold 1:\n")
        question = min(cuttable, key=lambda question: responses[question].gate_score or 0)
        [response] = _answers([question], {**flags, "heads": heads, "threshold": 1})
        _show(question, response)


def _answers(questions: list[str], flags: dict[str, Any]) -> list[Response]:
    with open_corrector(**options.given(flags)) as corrector:
        return list(answer(corrector, questions))


def _show(question: str, response: Response) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    gold = QUESTIONS[question]

    def passage(label: str, text: str, style: str = "") -> None:
        if text:
            console.print(f"  {label}", style="bold")
            console.print(textwrap.indent(text.strip("\n"), "    "), style=style)

    def graded(text: str | None) -> str:
        with closing(Verifier()) as verify:
            return f"{text or 'none'} ({'right' if verify(text, gold) else 'wrong'})"

    console.print(textwrap.fill(question, 96), style="bold cyan")
    if response.strategy != "correct":
        passage("Response", response.text)
        passage("How it went", "\n".join(account(response)))
        console.print(f"  Answer: {graded(response.answer)}. Expected: {gold}.\n")
        return
    console.print(f"  First answer: {graded(response.original_answer)}. {verdict(response)}")
    if not response.rounds:
        passage("Response", response.text)
    for tried in response.rounds:
        passage("Kept", tried.kept_text)
        passage("Dropped" if tried.accepted else "Doubted, but kept", tried.dropped_text, "red")
        passage("Inserted", tried.turn_text and repr(tried.turn_text), "yellow")
        label = "New ending" if tried.accepted else "New ending, rejected by the gate"
        passage(label, tried.suffix_text, "green")
    console.print(f"  Answer: {graded(response.answer)}. Expected: {gold}.\n")
