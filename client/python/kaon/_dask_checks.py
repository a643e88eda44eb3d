"""Refuses the Dask graphs that would give a wrong result on a cluster."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef, _execute_subgraph


def check(graph: Mapping[Any, GraphNode], wanted: set[Hashable]) -> None:
    if missing := wanted.union(*(node.dependencies for node in graph.values())) - graph.keys():
        raise KeyError(f"{missing.pop()!r} is not a key of the graph")
    for key, node in graph.items():
        name = key[0] if type(key) is tuple and key else key
        if type(name) is not str:
            continue
        if name.startswith(("partd-", "zpartd-")):
            raise ValueError(
                "this graph shuffles through local files, which other hosts can't see; import kaon.dask "
                "before you build it, or choose the shuffle method 'tasks'"
            )
        if "store-map" in name and any(map(_is_in_memory, _store_targets(node, graph))):
            raise ValueError(
                "tasks run in other processes, so store can't change a NumPy array of yours; "
                "assign the result of compute() to it, or store to a Zarr array"
            )


def _store_targets(node: object, scope: Mapping[Any, object]) -> Iterator[object]:
    """What `dask.array.store` writes to in this task, which may be several that Dask has fused."""
    if not isinstance(node, Task):
        return
    if node.func is _execute_subgraph:
        tasks, _, names, *values = node.args
        arguments = {name: _resolve(value, scope) for name, value in zip(names, values, strict=True)}
        for task in tasks.values():
            yield from _store_targets(task, ChainMap(arguments, tasks))
    elif getattr(node.func, "__name__", None) == "load_store_chunk":
        target = _resolve(node.args[1], scope)
        yield target.value if isinstance(target, DataNode) else target


def _resolve(node: object, scope: Mapping[Any, object]) -> object:
    while isinstance(node, TaskRef | Alias):
        node = scope.get(node.target if isinstance(node, Alias) else node.key)
    return node


def _is_in_memory(target: object) -> bool:
    # Only a graph of arrays gets here, and Dask itself doesn't need NumPy.
    import numpy

    return isinstance(target, numpy.ndarray)
