"""An evaluation with the paper's controls. Without heads, it can have only `forced`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from upturn.answers.verify import Grader
from upturn.core.config import PLAIN_CONTROLS, SELECTIONS, Recipe
from upturn.core.errors import InputError
from upturn.corrector.corrector import Corrector
from upturn.engines.tokens.trace import TokenTrace
from upturn.lab.runs.dry_run import Need, Stock
from upturn.lab.runs.orders import rotations
from upturn.lab.runs.plan import Entry, Plan
from upturn.paper.controls import control, may_start_again, scoring
from upturn.paper.cuts import Rollout


class Controlled(Plan):
    def __init__(self, *arguments: Any) -> None:
        self.recipes: dict[str, Recipe] = {}  # of the heads' method, and then of its variants
        super().__init__(*arguments)
        needy = {*self.config.controls, *self.config.variants} - {*PLAIN_CONTROLS, "forced"}
        if needy and not self.recipes:
            raise InputError(
                f"These need heads and --strategy correct: {', '.join(sorted(needy))}."
            )

    def entry(
        self, name: str, correctors: Mapping[str, Corrector], is_right: Callable[[str | None], bool]
    ) -> Entry:
        config, main = self.config, next(iter(correctors.values()))
        if name == "base" and {"best_by_gate", "upturn_weighted_vote"} & {*config.controls}:
            judge = correctors[config.primary] if config.primary in self.recipes else main
            return Entry(name, scoring(judge), config.num_base)
        if name in self.samplers():
            return super().entry(name, correctors, is_right)
        corrector = correctors.get(name) or control(name, main, is_right)
        restarts = may_start_again(name, corrector.backend.recipe)
        group = config.evaluation_group
        return Entry(name, corrector, group, rotations(group) if restarts else ())

    def needs(self, stock: Stock, verify: Grader) -> Iterator[Need]:
        yield from super().needs(stock, verify)
        config, group = self.config, self.config.evaluation_group
        controls = {*config.controls} - {*self.samplers(), *SELECTIONS}
        recipes = self.recipes | dict.fromkeys(controls, self.backend.recipe)
        if most := sum(_most(n, own) * len(self.questions_of(n)) for n, own in recipes.items()):
            stored = sum(
                min(self._stored_endings(trace, [trace.sample]), len(config.seeds))
                for _, trace in stock.drafts(self.evaluation, group)
            )
            yield stock.need("Corrections", len(config.seeds) * group * most, False, stored)

    def _stored_endings(self, trace: TokenTrace, samples: Sequence[int]) -> int:
        reasoner, stored = self.backend.reasoner, self.backend.source.stored
        menu = [action for action in Rollout(reasoner, trace).menu if action.name != "restart"]
        return sum(len(stored(action.request(reasoner, trace, samples))) for action in menu)


def _most(name: str, recipe: Recipe) -> int:
    """Corrections of one answer. One that may start again is also tried in other orders."""
    if not may_start_again(name, recipe):
        return recipe.rounds
    return 2 if recipe.rounds == 1 else 6 * recipe.rounds
