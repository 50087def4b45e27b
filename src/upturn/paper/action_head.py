"""Beyond the paper: a head that gives every action, keeping included, a chance of success."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from upturn.engines.tokens.actions import Action
from upturn.paper.cuts import KEEP, Rollout, turn_name
from upturn.paper.logistic import Logistic
from upturn.paper.reader import Features

_NUM_FACTS = 7


class ActionHead(nn.Module):
    spending: Tensor

    def __init__(self, width: int, num_turns: int) -> None:
        super().__init__()
        self.kinds = ["keep", "restart", "force", *map(turn_name, range(num_turns))]
        # Stored weights have this name.
        self.probe = Logistic([width] * 3 + [1] * (len(self.kinds) * _NUM_FACTS))
        # For each kind, the share of its budget that it spent in training.
        self.register_buffer("spending", torch.ones(len(self.kinds)))

    def inputs(self, rollout: Rollout, features: Features, actions: Sequence[Action]) -> Tensor:
        """(A, D). NaN marks what does not apply to an action, which is then ignored."""
        trace, whole = rollout.trace, features.named["middle_mean"]
        at_cuts = {a.cut: row for a, row in zip(rollout.actions, features.cuts, strict=True)}
        absent = torch.full_like(whole, torch.nan)
        rows = []
        for action in actions:
            facts = absent.new_zeros(len(self.kinds), _NUM_FACTS)  # a row of weights for each kind
            facts[self.kinds.index(action.name)] = facts.new_tensor(
                [
                    1,
                    trace.finish_reason == "length",
                    trace.answer is not None,
                    float(features.named["logprob"]),
                    trace.tokens / rollout.budget,
                    action.cut / trace.tokens,
                    action.budget / rollout.budget,
                ]
            )
            cut = at_cuts[action.cut] if action.new_turn else absent
            # What a trace says about keeping it differs from what it says about trying again.
            sides = [whole, absent]
            rows.append(
                torch.cat([cut, *(sides if action == KEEP else sides[::-1]), facts.flatten()])
            )
        return torch.stack(rows)

    @torch.no_grad()
    def values(
        self, rollout: Rollout, features: Features, actions: Sequence[Action], token_price: float
    ) -> Tensor:
        """Chances of success (A,), less `token_price` for each 1,000 tokens expected."""
        tokens = [self.spending[self.kinds.index(a.name)] * a.budget for a in actions]
        chances = self.probe(self.inputs(rollout, features, actions)).sigmoid()
        return chances - token_price * torch.stack(tokens) / 1000
