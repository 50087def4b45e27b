"""What an engine tells the library that steps its batch in a child process."""

from collections.abc import Mapping
from typing import Any

from upturn.core.child import Child
from upturn.core.files import Json


class Orders(Child):
    """Additions and cancellations take effect at the next step."""

    def __init__(self, module: str, settings: Json, environment: Mapping[str, str]) -> None:
        super().__init__(module, settings, environment)
        self._added: list[Json] = []
        self._cancelled: list[int] = []

    def add(self, request_id: int, prompt_ids: tuple[int, ...], config: Json) -> None:
        self._added.append({"id": request_id, "prompt_ids": prompt_ids, "config": config})

    def cancel(self, request_id: int) -> None:
        self._cancelled.append(request_id)

    def exchange(self) -> dict[int, Any]:
        """One step. What it brought, by request."""
        orders, self._added, self._cancelled = [self._added, self._cancelled], [], []
        return {int(request_id): progress for request_id, progress in self.ask(orders).items()}
