"""Runs every strategy on the same samples, and makes a record of each response."""

from collections.abc import Iterator, Mapping
from functools import partial
from statistics import fmean

from upturn.answers.groups import Groups
from upturn.answers.verify import Grader
from upturn.core.config import SELECTIONS
from upturn.core.episode import allowance_of, revises
from upturn.core.files import Json
from upturn.core.parallel import IN_FLIGHT, parallel_map
from upturn.core.progress import stage
from upturn.corrector.corrector import Corrector
from upturn.lab.questions.reading import Question
from upturn.lab.runs.orders import side_by_side
from upturn.lab.runs.plan import Entry, Plan
from upturn.strategies.single import Single


def compare(plan: Plan, correctors: Mapping[str, Corrector], verify: Grader) -> Iterator[Json]:
    controls = [name for name in plan.config.controls if name not in SELECTIONS]
    # Base comes first, so that the others find its samples whole in the store.
    sizes = {name: len(plan.questions_of(name)) for name in ("base", *correctors, *controls)}

    def records_of(index: int) -> list[Json]:
        question = plan.evaluation[index]
        is_right = partial(verify, gold=question.gold)
        entries = (plan.entry(n, correctors, is_right) for n, size in sizes.items() if index < size)
        return [record for entry in entries for record in _records(entry, question, verify)]

    total = 0
    for name, size in sizes.items():
        _, corrector, answers, other_orders = plan.entry(name, correctors, bool)
        total += size * corrector.most_traces * (answers + sum(map(len, other_orders)))
    in_flight = max(16, IN_FLIGHT // plan.config.evaluation_group)
    with stage("Evaluation", total, plan.backend.meter):
        for records in parallel_map(records_of, range(len(plan.evaluation)), in_flight):
            yield from records


def _records(entry: Entry, question: Question, verify: Grader) -> Iterator[Json]:
    # A question with a gold answer has a short one.
    corrector, gold = entry.corrector.but(short_answer=True), question.gold
    responses = corrector.answers(question.text, side_by_side(entry.answers), verify.same)
    changes = [
        verify(each.answer, gold) - verify(each.original_answer, gold)
        for orders in entry.other_orders
        for each in corrector.answers(question.text, orders, verify.same)
    ]
    budget = corrector.backend.reasoner.budget(tuple(responses[0].prompt_ids))
    allowance = allowance_of(strategy := corrector.strategy, budget)
    groups = Groups(verify.same)  # told apart without the gold answer
    for given in filter(None, (response.answer for response in responses)):
        groups.add(given)
    votes = {each: number for number, group in enumerate(groups.all) for each in group}
    for sample, response in enumerate(responses):
        answer = response.answer
        yield {
            "strategy": entry.name,
            "question": question.id,
            "sample": sample,
            "correct": verify(answer, gold),
            "undecided": verify.undecided.get((answer, gold)),
            "original_correct": verify(response.original_answer, gold),
            "vote": votes.get(answer or ""),
            "allowance_tokens": allowance or response.usage.generated_tokens,
            **{key: value for key, value in response.to_dict().items() if key != "strategy"},
            # Other strategies stop or pass over their first trace, which is then no baseline.
            "corrects": revises(strategy) or isinstance(strategy, Single),
            "change_over_orders": fmean(changes) if changes else None,
        }
