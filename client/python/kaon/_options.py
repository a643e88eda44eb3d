"""The options of calls and actors."""

from typing import Any

from kaon import _flags
from kaon._native import Target

_OF_EXECUTORS = ("cpus", "mem", "resources", "on", "timeout", "retries")


class Options:
    def __init__(self, keywords: dict[str, Any]) -> None:
        """Takes the keywords of `options` that were given."""
        self.keywords = keywords
        self.returns = _flags.whole("returns", keywords.get("returns", 1)) or 1
        restarts = _flags.whole("restarts", keywords.get("restarts", 0), least=0) or 0
        settings = _flags.of_command([], {name: keywords.get(name) for name in _OF_EXECUTORS}).settings
        self.target = Target(settings, self.returns, bool(keywords.get("recompute", True)), restarts)
        self.timeout = _flags.worded_duration(keywords.get("timeout"))


NONE = Options({})
