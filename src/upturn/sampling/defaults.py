"""How to ask a model that has no heads to say so."""

from typing import Any

from upturn.engines.checkpoint import Checkpoint
from upturn.text.chat import Chat

THINKING_BUDGET, PLAIN_BUDGET = 3072, 1024


def thinks(chat: Chat) -> bool:
    hello = [{"role": "user", "content": "Hello"}]
    return chat.prompt_ids(hello) != chat.prompt_ids(hello, thinking=False)


def settings_for(checkpoint: Checkpoint, chat: Chat) -> dict[str, Any]:
    """A budget that leaves half the context to the question, and the sampling of its makers."""
    budget = min(THINKING_BUDGET if thinks(chat) else PLAIN_BUDGET, checkpoint.context // 2)
    published = checkpoint.published_sampling
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1} if published else {}
    return {"max_tokens": budget, **neutral, **published}
