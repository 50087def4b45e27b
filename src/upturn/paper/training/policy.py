"""Fits the cut policy: draw cuts of failed rollouts, try each, and move towards the rescues."""

from collections.abc import Sequence
from typing import Any

import torch

from upturn.core.config import Config
from upturn.core.errors import RunFailed
from upturn.core.parallel import parallel_map
from upturn.core.progress import stage
from upturn.paper.heads import Heads
from upturn.paper.training.examples import Audit, Example, Sampler
from upturn.paper.training.loss import advantages, draw_cuts, entropy, policy_loss


def eligible_examples(examples: Sequence[Example]) -> list[Example]:
    failed = [example for example in examples if not example.correct]
    eligible = [example for example in failed if example.num_cuts >= 2]
    if not eligible:
        raise RunFailed(
            "no_eligible_rollouts",
            f"{len(failed)} of {len(examples)} training rollouts failed, and none of those has two "
            "cuts to choose between. Use more or harder questions.",
        )
    return eligible


def train_policy(
    heads: Heads,
    eligible: Sequence[Example],
    sampler: Sampler,
    config: Config,
    generator: torch.Generator,
    audit: Audit,
) -> list[dict[str, Any]]:
    """Returns a summary of each step."""

    def rescue(draw: tuple[Example, torch.Tensor]) -> list[list[dict[str, Any]]]:
        """A record for each of the G cuts and M suffixes."""
        example, drawn = draw
        rollout = sampler.rollout(example)
        actions = [rollout.actions[index] for index in drawn.tolist()]
        return sampler.rescues(example, rollout, actions, config.suffixes)

    optimizer = torch.optim.AdamW(heads.cut.parameters(), lr=config.learning_rate, weight_decay=0)
    history = []
    for step in range(1, config.steps + 1):
        order = torch.randperm(len(eligible), generator=generator)[: config.batch_size]
        batch = [eligible[index] for index in order.tolist()]
        features = [sampler.reader.read([sampler.rollout(e)])[0].cuts for e in batch]  # (C, d)
        with torch.no_grad():
            old = [heads.cut(cuts).log_softmax(-1) for cuts in features]  # (C,)
        draws = [draw_cuts(logprobs.exp(), config.cuts, generator) for logprobs in old]  # (G,)

        rates = []  # (G,) each
        num_samples = sum(1 + len(drawn) * config.suffixes for drawn in draws)
        with stage(f"Rescues, step {step} of {config.steps}", num_samples, sampler.backend.meter):
            for records in parallel_map(rescue, zip(batch, draws, strict=True)):
                rescued = torch.tensor([[r["correct"] for r in of_cut] for of_cut in records])
                rates.append(rescued.float().mean(-1))
                for of_cut in records:
                    for record in of_cut:
                        audit({"step": step, **record})

        for _ in range(config.ppo_epochs):
            losses = [
                policy_loss(heads.cut(cuts), drawn, was[drawn], advantages(rate))
                for cuts, drawn, was, rate in zip(features, draws, old, rates, strict=True)
            ]
            loss = torch.stack(losses).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        history.append(
            {
                "step": step,
                "rollouts": len(batch),
                "rollouts_with_signal": sum(bool(advantages(rate).any()) for rate in rates),
                "rescue_rate": float(torch.cat(rates).mean()),
                "entropy": float(torch.stack([entropy(logprobs) for logprobs in old]).mean()),
                "loss": loss.item(),
            }
        )
    return history


def check_signal(history: dict[str, Any]) -> None:
    if "policy" in history and not any(step["rollouts_with_signal"] for step in history["policy"]):
        raise RunFailed(
            "no_rescue_signal",
            "No cut rescued a rollout more often than its other cuts did, so only the entropy "
            "bonus moved the policy. More questions, steps or suffixes may find a difference.",
        )
