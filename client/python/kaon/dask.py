"""A Dask scheduler: `collection.compute(scheduler=kaon.dask.get)`.

Importing this module makes "tasks" Dask's way to shuffle, unless one is configured. Its default goes through
files, which other hosts can't see.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Mapping
from concurrent import futures
from typing import Any

import dask.config
from dask._task_spec import Alias, DataNode, GraphNode, convert_legacy_graph, cull
from dask.core import flatten
from dask.order import order

from kaon import _dask_checks
from kaon._future import Future
from kaon._shared_pool import choose_pool
from kaon._submitter import Submitter

__all__ = ["get"]

_SHUFFLE = "dataframe.shuffle.method"


def get(dsk: Any, keys: Any, pool: Submitter | None = None, num_workers: int | None = None, **_: Any) -> Any:
    """Computes these keys of a Dask graph. Each task is a call, and only the keys' values are fetched.

    Args:
        dsk, keys: As Dask passes them to any scheduler.
        pool: The pool to use, or what its `options` gives. By default, one that stays warm between uses.
        num_workers: Without `pool`, the most executors at once. By default, the caller's share.
    """
    pool = choose_pool(pool, num_workers or dask.config.get("num_workers", None), {})
    wanted = set(flatten([keys]))
    graph = cull(convert_legacy_graph(dsk if isinstance(dsk, Mapping) else dsk.__dask_graph__()), wanted)
    _dask_checks.check(graph, wanted)
    # A pool keeps a future alive while it is pending. After that, a future would keep its value stored.
    started: list[weakref.ref[Future[Any]]] = []
    try:
        outputs = _submit(pool, graph, wanted, started)
        for future in futures.wait(outputs.values(), return_when=futures.FIRST_EXCEPTION).done:
            future.result()
        return _nested(keys, outputs)
    except BaseException:
        for reference in reversed(started):
            if (pending := reference()) is not None:
                pending.cancel(force=True)
        raise


def _submit(
    pool: Submitter, graph: dict[Any, GraphNode], wanted: set[Hashable], started: list[Any]
) -> dict[Hashable, Future[Any]]:
    """Gives the futures of the wanted keys. Any other is dropped once all that take it are submitted."""
    uses = Counter(key for node in graph.values() for key in node.dependencies)
    uses.update(wanted)
    priorities = order(graph)
    live: dict[Hashable, Future[Any]] = {}
    for key in sorted(graph, key=priorities.__getitem__):
        node = graph[key]
        if isinstance(node, Alias):
            live[key] = live[node.target]
        elif isinstance(node, DataNode):
            live[key] = pool.put(node.value)
        else:
            live[key] = pool.submit(_run_task, node, {each: live[each] for each in node.dependencies})
            started.append(weakref.ref(live[key]))
        for each in node.dependencies:
            uses[each] -= 1
            if uses[each] == 0:
                del live[each]
    return live


def _run_task(task: GraphNode, values: dict[Hashable, Any]) -> Any:
    return task(values)


def _nested(keys: Any, outputs: dict[Hashable, Future[Any]]) -> Any:
    if isinstance(keys, list):
        return tuple(_nested(each, outputs) for each in keys)
    return outputs[keys].result()


if dask.config.get(_SHUFFLE, None) is None:
    dask.config.set({_SHUFFLE: "tasks"})
