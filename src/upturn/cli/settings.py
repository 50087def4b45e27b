"""The settings of a command that answers questions."""

import logging
from collections.abc import Mapping
from typing import Any

from upturn.core.config import Config, Recipe, Runtime, Tactics, own_settings, read_settings
from upturn.core.errors import InputError

log = logging.getLogger(__name__)


def settings_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `--config`, and then of the other flags. A file for `eval` serves here too."""
    given = dict(flags)
    if "config" not in given:
        return given
    config = Config.checked(read_settings(given.pop("config")))
    read = {"heads", *Recipe.model_fields, *Tactics.model_fields, *Runtime.model_fields}
    if unread := sorted(config.model_fields_set - read - {"preset", "strategies"}):
        log.warning("Only for training and evaluation, and so ignored: %s.", ", ".join(unread))
    settings = config.model_dump(include=config.model_fields_set & read)
    if "sampling_seed" in settings:
        settings["seed"] = settings.pop("sampling_seed")
    if config.strategies and "strategy" not in given:
        if len(config.strategies) > 1:
            raise InputError("The settings name several strategies. Pick one with --strategy.")
        settings["strategy"], own = own_settings(config.strategies[0])
        settings |= own
    return settings | given
