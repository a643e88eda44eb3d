"""What pandas and pydantic record about the script's classes, outside of those classes."""

import sys
from typing import Any

from kaon._mirror import classes, names

# The name of the class in pandas that has it, its own name, and its class.
Accessor = tuple[str, str, object]
# A model's type arguments, and the class that they give.
Subscription = tuple[tuple[Any, ...], type]

_GENERIC = "__pydantic_generic_metadata__"


def pandas_accessors() -> list[Accessor]:
    found = []
    for owner in ("DataFrame", "Series", "Index"):
        kind = getattr(sys.modules.get("pandas"), owner, None)
        for name in sorted(getattr(kind, "_accessors", ())):
            if accessor := getattr(vars(kind).get(name), "_accessor", None):
                found.append((owner, str(name), accessor))
    return found


def register_pandas_accessors(accessors: list[Accessor]) -> None:
    present = pandas_accessors()
    for owner, name, accessor in accessors:
        if (owner, name, accessor) not in present:
            names.find("pandas.api.extensions", f"register_{owner.lower()}_accessor")(name)(accessor)


def is_generic_model(kind: type) -> bool:
    metadata = classes.real_dict(kind).get(_GENERIC)
    return type(metadata) is dict and bool(metadata.get("parameters")) and metadata.get("origin") is None


def subscriptions(model: type) -> list[Subscription]:
    """Such as `Box[int]`, for `Box`."""
    subclasses: list[type] = type.__subclasses__(model)
    described = ((classes.real_dict(it).get(_GENERIC, {}), it) for it in subclasses)
    return [(metadata["args"], it) for metadata, it in described if metadata.get("origin") is model]


def register_subscriptions(model: type, found: list[Subscription]) -> None:
    remember = names.find("pydantic._internal._generics", "set_cached_generic_type")
    for arguments, kind in found:
        remember(model, arguments, kind, model, arguments)
