"""How often each action, at each place, rescued a failed training rollout."""

from collections import defaultdict
from typing import Any

PLACES = 5


class RescueRates:
    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], dict[tuple[Any, ...], bool]] = defaultdict(dict)

    def add(self, record: dict[str, Any]) -> None:
        if not record["original_correct"]:
            place = min(int(record["position"] * PLACES), PLACES - 1)
            # A cut that is drawn again gives the same stored samples, which count once.
            sample = tuple(record[key] for key in ("question", "rollout", "cut", "sample"))
            self._outcomes[record["action"], place][sample] = record["correct"]

    def summary(self) -> list[dict[str, Any]]:
        return [
            {
                "action": action,
                "position": (place + 0.5) / PLACES,
                "samples": len(outcomes),
                "rescued": sum(outcomes.values()) / len(outcomes),
            }
            for (action, place), outcomes in sorted(self._outcomes.items())
        ]
