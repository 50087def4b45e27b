"""The two small networks that are trained. Everything else stays frozen."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from upturn.paper.action_head import ActionHead
from upturn.paper.logistic import Logistic

CUT_HIDDEN = 128
GATE_HIDDEN = 64


class Head(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.inner = nn.Linear(width, hidden)
        self.outer = nn.Linear(hidden, 1)

    def forward(self, features: Tensor) -> Tensor:
        """Features (..., d) to logits (...)."""
        return self.outer(nn.functional.gelu(self.inner(self.norm(features)))).squeeze(-1)


class Heads(nn.Module):
    """A gate and a policy, which share no parameter. By default both are the paper's.

    With `gate_features` the gate is a logistic regression on those. With `num_turns`, the number of
    instructions, the policy values every kind of action in place of choosing a cut.
    """

    def __init__(
        self,
        width: int,
        seed: int = 0,
        gate_features: Sequence[str] | None = None,
        num_turns: int | None = None,
    ) -> None:
        super().__init__()
        self._gate_features = gate_features or ("answer",)
        self.gate_temperature = 1.0
        self.gate_single_class = False  # it had nothing to tell apart, and passes every answer
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            sizes = [1 if name == "logprob" else width for name in self._gate_features]
            self.gate = Logistic(sizes) if gate_features else Head(width, GATE_HIDDEN)
            if num_turns:
                self.actions = ActionHead(width, num_turns)
            else:
                self.cut = Head(width, CUT_HIDDEN)

    def gate_input(self, features: Mapping[str, Tensor]) -> Tensor | None:
        if "answer" not in features:
            return None
        return torch.cat([features[name] for name in self._gate_features])

    @torch.no_grad()
    def gate_score(self, features: Mapping[str, Tensor]) -> float:
        """The chance that an answer is right. Without an answer there is none."""
        inputs = self.gate_input(features)
        if inputs is None:
            return 0.0
        logit = self.gate(inputs).double() / self.gate_temperature
        if self.gate_single_class:
            logit = torch.tensor(torch.inf).double()
        # Never rounded up to 1, so that a threshold of 1 corrects everything.
        return float(logit.clamp_max(30).sigmoid())

    @torch.no_grad()
    def cut_probabilities(self, cut_features: Tensor) -> Tensor:
        """Features (C, d) to the policy (C,)."""
        return self.cut(cut_features).softmax(-1)
