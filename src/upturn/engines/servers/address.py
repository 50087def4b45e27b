"""Where a server is, and the key that we hold for it."""

import os
from dataclasses import dataclass, field
from typing import Self

API_KEY_VARIABLE = "UPTURN_ENGINE_API_KEY"


@dataclass(frozen=True)
class Address:
    url: str  # without /v1
    key: str = field(repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        return cls(url.rstrip("/").removesuffix("/v1"), key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    def without_key(self, text: str) -> str:
        return text.replace(self.key, "***") if self.key else text
