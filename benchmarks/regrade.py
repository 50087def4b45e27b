"""Grades a published run again, from its archive, with no model's weights.

    python benchmarks/regrade.py results/gsm8k-test test.jsonl results/gsm8k/generations.jsonl

Each response is put together again from the generations and the action that its record names.
So every decision of the heads stays as it was, and only answers and verdicts can change. Those
that do are listed on stderr.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from upturn.config import Recipe
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import EngineInfo
from upturn.evaluation.comparison import sampling_controls
from upturn.evaluation.controls import WAIT
from upturn.evaluation.summary import summarize
from upturn.gates.trained import action_menu
from upturn.method.actions import Action, turn_action
from upturn.report.content import counted, points
from upturn.report.markdown import table
from upturn.sampling.reasoner import Reasoner
from upturn.storage.archive import Archive
from upturn.storage.folder import RunFolder
from upturn.storage.store import Store, generation_keys
from upturn.tasks.questions import read_questions
from upturn.tasks.verify import Verifier


def action_of(record, reasoner, rollout):
    name, cut, chat, recipe = record["action"], record["cut"], reasoner.chat, reasoner.recipe
    inline = {"inline": recipe.instruction + "\n\n", "continue": "", "wait": WAIT}
    if name in inline:
        budget = recipe.max_tokens - (name != "wait") * cut
        return Action(name, cut, chat.inline(inline[name]), budget)
    if name == "turn_after":
        end = rollout.generation.transcript.boundary_at(cut)
        return turn_action(name, end, reasoner.turns(())[0], recipe.max_tokens)
    return next(a for a in action_menu(reasoner, rollout) if (a.name, a.cut) == (name, cut))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data")
    parser.add_argument("archive", type=Path)
    args = parser.parse_args()

    run, verify = RunFolder(args.run), Verifier()
    outcome, scratch = run.outcome(), tempfile.TemporaryDirectory()
    config, info = outcome["config"], EngineInfo(**outcome["provenance"]["engine"])
    group = config["evaluation_group"]
    store = Store(Path(scratch.name, "store.sqlite"))
    Archive(args.archive, store)
    recipe = Recipe(
        **{name: value for name, value in config.items() if name in Recipe.model_fields}
    )
    main_reasoner = Reasoner(Checkpoint.open(recipe.model), recipe, config["sampling_seed"])
    changes = {
        name: {k: v for k, v in c.items() if k != "heads"} for name, c in config["variants"].items()
    }
    recipes = {name: each for name, (each, _) in sampling_controls(recipe, group).items()}
    recipes |= {name: recipe.but(change) for name, change in changes.items()}
    reasoners = {name: main_reasoner.following(each) for name, each in recipes.items()}
    questions = {each.id: each for each in read_questions(args.data, "test").questions}

    def stored(request):
        [(sample, key)] = generation_keys(info, request).items()
        return store.generation(key, sample)

    generations, ballots = {}, defaultdict(list)

    def generations_of(record):
        """The first one, and the one that stands."""
        reasoner = reasoners.get(record["strategy"], main_reasoner)
        prompt_ids = reasoner.prompt_ids(questions[record["question"]].text)
        sample = record["sample"]
        standing = first = reasoner.rollout(
            prompt_ids, stored(reasoner.rollout_request(prompt_ids, [sample]))
        )
        if record["corrected"]:
            action = action_of(record, reasoner, first)
            sample += group * (action.name == "restart")
            suffix = stored(reasoner.ending_request(first, action, [sample]))
            standing = reasoner.ending(first, action, suffix)
        return first.generation, standing.generation

    def regraded(record):
        gold = questions[record["question"]].gold
        key = tuple(record[name] for name in ("strategy", "question", "sample", "action", "cut"))
        is_new = key not in generations
        first, standing = generations[key] = generations.get(key) or generations_of(record)
        answer, votes = standing.answer, ballots[record["strategy"], record["question"]]
        if answer is not None and not any(verify.same(answer, other) for other in votes):
            votes.append(answer)
        correct = verify(answer, gold)
        if is_new and (answer, correct) != (record["answer"], record["correct"]):
            print(
                f"{record['strategy']}: {record['answer']!r} ({record['correct']}) is now "
                f"{answer!r} ({correct}), gold {gold}, in {standing.transcript.text[-160:]!r}",
                file=sys.stderr,
            )
        return {
            **record,
            "answer": answer,
            "answer_source": standing.answer_source,
            "original_answer": first.answer,
            "correct": correct,
            "original_correct": verify(first.answer, gold),
            "vote": answer and next(i for i, v in enumerate(votes) if verify.same(answer, v)),
        }

    runs = [list(map(regraded, folder.records())) for folder in run.evaluated(outcome)]
    again = summarize(runs, outcome["primary"], config["controls"])["strategies"]
    rows = [
        [
            name,
            f"{outcome['strategies'][name]['accuracy']:.2%}",
            f"{now['accuracy']:.2%}",
            points(now["delta"]),
            counted(now["answer_sources"]),
        ]
        for name, now in again.items()
    ]
    print(table(["Strategy", "Published", "Graded again", "Points over base", "Answers"], rows))
    print(f"\nWith no verdict: {len(verify.undecided)}.")


if __name__ == "__main__":
    main()
