"""Stands in for an object that can't reach an executor, so that only a call that uses it fails."""

import pickle
from typing import Any, NoReturn

_OPERATIONS = """
    call iter next len contains getitem setitem delitem enter exit aenter aexit aiter anext await
    index int float fspath str add radd sub rsub mul rmul truediv rtruediv matmul lt le gt ge
"""


class Unavailable:
    __slots__ = ("__weakref__", "_cause")

    def __init__(self, cause: str | BaseException) -> None:
        object.__setattr__(self, "_cause", cause)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__array__":
            raise AttributeError(name)
        _fail(self)

    def __setattr__(self, name: str, value: object) -> None:
        _fail(self)

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> NoReturn:
        _fail(self)

    def __repr__(self) -> str:
        return f"<unavailable in an executor: {self._cause}>"


def _fail(self: Unavailable, *_args: object, **_kwargs: object) -> NoReturn:
    if isinstance(self._cause, BaseException):
        raise self._cause
    hint = "make it in the call, or in the pool's initializer"
    raise pickle.PicklingError(
        f"the call uses an object of the script that can't be sent: {self._cause}; {hint}"
    )


for _name in _OPERATIONS.split():
    setattr(Unavailable, f"__{_name}__", _fail)
