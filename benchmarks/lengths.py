"""Records a finished run's token counts, for a workload of `upturn bench`.

python benchmarks/lengths.py runs/thinking > src/upturn/bench/thinking.json
"""

import json
import sys
from functools import reduce
from pathlib import Path

from recorded import rollouts_of

from upturn.engines.protocol import shared_length
from upturn.lab.runs.folder import RunFolder


def main():
    run = RunFolder(Path(sys.argv[1]))
    reasoner, rollouts = rollouts_of(run.path)
    recipe, prompts = reasoner.recipe, [rollout.trace.prompt_ids for rollout, _ in rollouts]
    endings = {
        (r["question"], r["rollout"], r["cut"], r["sample"]): r for r in run.records("rescues")
    }
    shared = reduce(lambda a, b: a[: shared_length(a, b)], prompts)
    recorded = {
        "source": f"Token counts of {reasoner.checkpoint.name}: {len(rollouts)} rollouts and "
        f"{len(endings)} endings, at temperature {recipe.temperature}, top-k {recipe.top_k} and "
        f"top-p {recipe.top_p}.",
        "shared_prompt_tokens": len(shared),
        "turn_tokens": len(reasoner.chat.turn(recipe.instruction).ids_in_think),
        "failed_rollouts": [
            {
                "prompt_tokens": len(rollout.trace.prompt_ids),
                "cuts": [a.cut for a in rollout.actions],
            }
            for rollout, correct in rollouts
            if not correct and len(rollout.actions) >= 2
        ],
        "max_tokens": recipe.max_tokens,
        "cut_and_suffix_tokens": sorted([r["cut"], len(r["token_ids"])] for r in endings.values()),
    }
    lines = (f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
