"""Pickles a graph of objects as empty shells and then their contents.

`pickle` itself recurses, which fails for a long chain, and hashes an object in a cycle before it has its
attributes.
"""

from types import FunctionType
from typing import Any

from kaon._mirror import classes
from kaon._mirror.reducers import Call
from kaon._mirror.snapshot import ATOM_IDS


def is_needed(instances: list[Any]) -> bool:
    """Whether one of them hashes its attributes, and may be in a set or a dict that it holds."""
    kinds = {id(kind): kind for kind in map(type, instances)}
    hashing = {key for key, kind in kinds.items() if isinstance(kind.__hash__, FunctionType)}
    states = (classes.instance_state(it) for it in instances if id(type(it)) in hashing)
    return any(isinstance(it, list | set | dict) for state in states for it in state.values())


def contents(shells: list[Any]) -> list[Call]:
    """The calls that fill them. What a hash is likely to need comes first, and what needs hashes last."""
    scalars, others, sequences, tables = list[Call](), list[Call](), list[Call](), list[Call]()
    for shell in reversed(shells):
        base = classes.native_base(type(shell))
        if base in (list, dict, set):
            items = list(dict.items(shell) if base is dict else base.__iter__(shell))
            (sequences if base is list else tables).append(Call(base.__init__, shell, items))
        if type(shell) not in (list, dict, set) and (state := classes.instance_state(shell)):
            first = {name: it if id(type(it)) in ATOM_IDS else None for name, it in state.items()}
            scalars.append(Call(classes.set_instance_state, shell, first))
            others.append(Call(classes.set_instance_state, shell, state))
    return [*scalars, *others, *sequences, *tables]
