"""A finished run's training rollouts, for the benchmarks that need real traces."""

from upturn.core.config import Recipe
from upturn.engines.checkpoint import Checkpoint
from upturn.engines.protocol import Chunk
from upturn.engines.tokens.reasoner import Reasoner
from upturn.engines.tokens.trace import draft_of
from upturn.lab.runs.folder import RunFolder
from upturn.paper.cuts import Rollout


def rollouts_of(path):
    """The run's reasoner, and (rollout, whether it is correct) in the run's order."""
    run = RunFolder(path)
    config = run.outcome()["config"]
    recipe = Recipe(**{name: config[name] for name in Recipe.model_fields})
    reasoner = Reasoner(Checkpoint.open(recipe.model), recipe, config["sampling_seed"])
    prompts = {row["id"]: reasoner.prompt_ids(row["text"]) for row in run.records("questions")}

    def rollout(row):
        whole = Chunk(row["sample"], tuple(row["token_ids"]), None, row["finish_reason"])
        return Rollout(reasoner, draft_of(reasoner, prompts[row["question"]], whole))

    return reasoner, [(rollout(row), row["correct"]) for row in run.records("rollouts")]
