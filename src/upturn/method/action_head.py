"""Beyond the paper: a head that gives every action, keeping included, a chance of success."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from upturn.method.actions import KEEP, Action
from upturn.method.probe import Probe

_NUM_FACTS = 7


def turn_name(index: int) -> str:
    return f"turn_{index + 1}" if index else "turn"


@dataclass(frozen=True)
class Situation:
    """What the head knows of a rollout. The paper's policy sees only the text before a cut."""

    cut_features: dict[int, Tensor]  # (d,), by token index
    trace_feature: Tensor  # (d,), of the whole response
    mean_logprob: float  # NaN if unknown
    num_tokens: int
    max_tokens: int
    truncated: bool
    answered: bool


class ActionHead(nn.Module):
    spending: Tensor

    def __init__(self, width: int, num_turns: int) -> None:
        super().__init__()
        self.kinds = ["keep", "restart", "force", *map(turn_name, range(num_turns))]
        self.probe = Probe([width] * 3 + [1] * (len(self.kinds) * _NUM_FACTS))
        # For each kind, the share of its budget that it spent in training.
        self.register_buffer("spending", torch.ones(len(self.kinds)))

    def inputs(self, situation: Situation, actions: Sequence[Action]) -> Tensor:
        """(A, D). NaN marks what does not apply to an action, which the probe then ignores."""
        absent = torch.full_like(situation.trace_feature, torch.nan)
        rows = []
        for action in actions:
            facts = absent.new_zeros(len(self.kinds), _NUM_FACTS)  # a row of weights for each kind
            facts[self.kinds.index(action.name)] = facts.new_tensor(
                [
                    1,
                    situation.truncated,
                    situation.answered,
                    situation.mean_logprob,
                    situation.num_tokens / situation.max_tokens,
                    action.cut / situation.num_tokens,
                    action.budget / situation.max_tokens,
                ]
            )
            cut = situation.cut_features[action.cut] if action.new_turn else absent
            # What a trace says about keeping it differs from what it says about trying again.
            trace = [situation.trace_feature, absent]
            rows.append(
                torch.cat([cut, *(trace if action == KEEP else trace[::-1]), facts.flatten()])
            )
        return torch.stack(rows)

    @torch.no_grad()
    def values(self, situation: Situation, actions: Sequence[Action], token_price: float) -> Tensor:
        """Chances of success (A,), less `token_price` for each 1,000 tokens expected."""
        tokens = [self.spending[self.kinds.index(a.name)] * a.budget for a in actions]
        chances = self.probe(self.inputs(situation, actions)).sigmoid()
        return chances - token_price * torch.stack(tokens) / 1000
