"""Gives each executor a `__main__` that mirrors the caller's, as a fork would.

A *definition* is a function, a class or the like that can't be imported. It is made once in each executor,
and a token names it from then on. A *slot* is a place that holds a value: a global, or an attribute of a
definition. Any other object in a slot travels as a numbered *copy*, and gets a new number when it changes. A
call names a *manifest*, which lists the slots that it can reach and what they held at `submit`.

| In the caller | In both | In an executor |
|---|---|---|
| `origin` prepares calls | `manifest` is the format | `replica` installs manifests |
| `graph`, `nodes`, `copies`: what a call can reach | `values`, `reducers`: pickling | `importer` |
| `own_modules`, `inherited`, `snapshot` | `definitions`, `classes`, `tokens` | |

Nothing here knows how bytes travel. The caller is given a function that shares a blob, and an executor one
that fetches a blob and one that asks the caller a question.
"""
