"""Logging in an executor: the caller's loggers, with a stub for each of its handlers."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kaon._native import Watch

# No logger has this name. Its slot holds what applies to all.
_MODULE = " "
# `setLevel` and `disable` empty the root logger's cache of levels, and so remove this key.
_UNCHANGED = "unchanged since the last call"
# The field of a record that holds its finished text, if a call or the initializer gave the stub a formatter.
_FORMATTED = "kaon formatted text"

_handlers: "weakref.WeakValueDictionary[int, logging.Handler]" = weakref.WeakValueDictionary()


class _Handler(NamedTuple):
    key: int
    level: int
    name: str | None
    target: tuple[str, object]
    filters: tuple[Any, ...]


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    filters: tuple[Any, ...]
    handlers: tuple[_Handler, ...]


class _Module(NamedTuple):
    disabled_up_to: int
    level_names: tuple[tuple[int, str], ...]
    captures_warnings: bool
    record_factory: Any


_UNTOUCHED = _Logger(logging.NOTSET, True, False, (), ())


def capture(is_portable: Callable[[object], bool]) -> tuple[dict[str, object], Watch]:
    """The caller's settings by the names of their loggers, and what tells that they may have changed."""
    root: Any = logging.root
    root._cache[_UNCHANGED] = True
    internals = vars(logging)
    watched = [internals["_handlerList"], root.handlers]
    factory = logging.getLogRecordFactory()
    found: dict[str, object] = {
        _MODULE: _Module(
            root.manager.disable,
            tuple(internals["_levelToName"].items()),
            internals["_warnings_showwarning"] is not None,
            factory if factory is not logging.LogRecord and is_portable(factory) else None,
        )
    }
    for name, logger in [("", root), *list(root.manager.loggerDict.items())]:
        if isinstance(logger, logging.Logger):
            handlers = tuple(_describe(it, is_portable) for it in logger.handlers)
            filters = tuple(filter(is_portable, logger.filters))
            found[name] = _Logger(logger.level, logger.propagate, logger.disabled, filters, handlers)
    return found, Watch(watched, [(root._cache, _UNCHANGED)])


def is_default(settings: object) -> bool:
    return settings == _UNTOUCHED


def _describe(handler: logging.Handler, is_portable: Callable[[object], bool]) -> _Handler:
    _handlers[id(handler)] = handler
    filters = tuple(handler.filters) if all(map(is_portable, handler.filters)) else ()
    return _Handler(id(handler), handler.level, handler.name, _target(handler), filters)


def _target(handler: logging.Handler) -> tuple[str, object]:
    stream = getattr(getattr(handler, "stream", None), "name", None)
    return type(handler).__name__, str(getattr(handler, "baseFilename", stream))


def reduce_handler(handler: logging.Handler) -> tuple[Any, ...]:
    return _stub, (_describe(handler, lambda _: False),)


def handle(key: int, is_filtered: bool, fields: dict[str, Any]) -> None:
    """Gives one of the caller's handlers a record from an executor."""
    handler, record = _handlers.get(key), logging.LogRecord.__new__(logging.LogRecord)
    vars(record).update(fields)
    text = vars(record).pop(_FORMATTED, None)
    if handler is None:
        return
    deliver = handler.emit if is_filtered else handler.handle
    if text is None and not is_filtered:
        deliver(record)
        return
    with handler.lock or contextlib.nullcontext():
        formatter = handler.formatter
        if text is not None:
            handler.formatter = _FixedText(text)
        try:
            deliver(record)
        finally:
            handler.formatter = formatter


class _FixedText(logging.Formatter):
    def __init__(self, text: str) -> None:
        super().__init__()
        self._text = text

    def format(self, record: logging.LogRecord) -> str:
        return self._text


class Stub(logging.Handler):
    """Stands for one of the caller's handlers, and sends its records there."""

    # Takes the arguments of `handle` to the caller.
    send: Callable[[int, bool, dict[str, Any]], None]
    described: _Handler

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self.described.target[0] != "NullHandler" and not self._has_twin(record):
                Stub.send(self.described.key, bool(self.described.filters), self._fields(record))
        except Exception:
            self.handleError(record)

    def _has_twin(self, record: logging.LogRecord) -> bool:
        """A module that adds a handler as it is imported has done so here again."""
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None and self not in logger.handlers:
            logger = logger.parent
        others = () if logger is None else logger.handlers
        return any(not isinstance(it, Stub) and _target(it) == self.described.target for it in others)

    def _fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields = vars(record) | {"exc_info": None}
        if self.formatter is not None:
            fields[_FORMATTED] = self.format(record)
        arguments = record.args if isinstance(record.args, tuple) else (record.args,)
        if not all(type(it) in (str, int, float, bool, type(None)) for it in (record.msg, *arguments)):
            is_structured = type(record.msg) is dict and not record.args
            fields |= {"msg": record.msg if is_structured else record.getMessage(), "args": ()}
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        return fields


_stubs: dict[int, Stub] = {}
_applied: dict[str, _Logger] = {}


def _stub(described: _Handler) -> Stub:
    stub = _stubs.get(described.key) or _stubs.setdefault(described.key, Stub())
    stub.described, stub.level, stub.name = described, described.level, described.name
    stub.filters = list(described.filters)
    return stub


def apply(name: str, settings: Any) -> None:
    """Changes only what the caller has changed, so that what the initializer set stands."""
    if isinstance(settings, _Module):
        logging.disable(settings.disabled_up_to)
        for level, level_name in settings.level_names:
            logging.addLevelName(level, level_name)
        logging.captureWarnings(settings.captures_warnings)
        if settings.record_factory is not None:
            logging.setLogRecordFactory(settings.record_factory)
        return
    logger, before = logging.getLogger(name), _applied.get(name)
    _applied[name] = settings
    if before is None or settings.level != before.level:
        logger.setLevel(settings.level)
    if before is None or settings[1:3] != before[1:3]:
        logger.propagate, logger.disabled = settings.propagate, settings.disabled
    before = before or _UNTOUCHED
    logger.filters = [*(it for it in logger.filters if it not in before.filters), *settings.filters]
    old, new = ({it.key: it for it in each.handlers} for each in (before, settings))
    for key in old.keys() - new.keys():
        logger.removeHandler(_stubs[key])
    for key, described in new.items():
        stub = _stub(described)
        if key not in old:
            logger.addHandler(stub)


@contextlib.contextmanager
def keeping_levels() -> Iterator[None]:
    """For an import that the caller did before it set its levels."""
    levels = {name: logging.getLogger(name).level for name in _applied}
    try:
        yield
    finally:
        for name, level in levels.items():
            if logging.getLogger(name).level != level:
                logging.getLogger(name).setLevel(level)
