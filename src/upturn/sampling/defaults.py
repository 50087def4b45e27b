"""How to ask a model that has no heads to say so."""

from typing import Any

from upturn.engines.checkpoint import Checkpoint


def settings_for(checkpoint: Checkpoint) -> dict[str, Any]:
    """No budget but its context, and the sampling of its makers."""
    published = checkpoint.published_sampling
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1} if published else {}
    return {"max_tokens": None, **neutral, **published}
