"""Which globals a piece of code or an annotation can reach."""

import functools
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_GLOBAL_OPERATIONS = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
_DYNAMIC_BUILTINS = frozenset({"globals", "eval", "exec"})
_DYNAMIC_NAMES = frozenset({"__main__", "__globals__", "f_globals"})
# Libraries evaluate the strings that these are given among their caller's globals.
_EVALUATORS = frozenset({"query", "eval", "evaluate", "from_formula", "ols", "glm", "dmatrix", "dmatrices"})


class Usage(NamedTuple):
    globals: tuple[str, ...]
    stores: frozenset[str]
    attribute_stores: frozenset[str]
    imports: frozenset[str]
    # Those of attributes too.
    names: frozenset[str]
    # Whether it can reach globals that it doesn't name.
    is_dynamic: bool


@functools.lru_cache(4096)
def of_code(code: CodeType) -> Usage:
    import dis

    codes = list(with_nested(code))
    instructions = [(it.opname, it.argval) for each in codes for it in dis.get_instructions(each)]
    named = [name for operation, name in instructions if operation in _GLOBAL_OPERATIONS]
    names = frozenset(name for each in codes for name in each.co_names)
    texts = [constant for each in codes for constant in each.co_consts if isinstance(constant, str)]
    is_dynamic = (
        not _DYNAMIC_BUILTINS.isdisjoint(named)
        or not _DYNAMIC_NAMES.isdisjoint(names)
        or ("modules" in names and ("__name__" in named or "__module__" in names or "__main__" in texts))
    )
    if not _EVALUATORS.isdisjoint(names) or "get_type_hints" in names or code.co_name == "__annotate__":
        named += (word for text in texts for word in _words(text))
    named += (word for text in texts if "@" in text for word in re.findall(r"(?<!\w)@(\w+)", text))
    stores, attribute_stores, imports = (
        frozenset(name for operation, name in instructions if operation == wanted)
        for wanted in ("STORE_GLOBAL", "STORE_ATTR", "IMPORT_NAME")
    )
    return Usage(tuple(dict.fromkeys(named)), stores, attribute_stores, imports, names, is_dynamic)


def of_annotation(annotation: object) -> Iterator[str]:
    """The names in its strings, which `typing.get_type_hints` would look up."""
    if isinstance(annotation, str):
        yield from _words(annotation)
    elif isinstance(annotation, list | tuple):
        for part in annotation:
            yield from of_annotation(part)
    elif type(annotation).__module__ in ("typing", "types", "annotationlib") and not _is_literal(annotation):
        yield from of_annotation(getattr(annotation, "__forward_arg__", ()))
        yield from of_annotation(getattr(annotation, "__args__", ()))


def _is_literal(annotation: object) -> bool:
    return getattr(getattr(annotation, "__origin__", None), "_name", None) == "Literal"


def _words(text: str) -> list[str]:
    return re.findall(r"(?<![\w.])[^\W\d]\w*", text)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
