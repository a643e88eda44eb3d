"""Pickles what a fork inherits and `pickle` refuses: locks, open files, shared memory and the like."""

import contextlib
import contextvars
import gc
import io
import itertools
import logging
import os
import re
import struct
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from concurrent import futures
from typing import Any

from kaon._mirror import classes, logs, names, reducers, text_files
from kaon._mirror.reducers import Reducer, Reduction
from kaon._mirror.unavailable import Unavailable

_pickling = threading.local()

# The method that makes each type of view.
DICT_VIEWS: dict[type, Any] = {
    type(method(kind())): method
    for kind in (dict, OrderedDict)
    for method in (kind.keys, kind.values, kind.items)
}


def handle_reducer(kind: type) -> Reducer | None:
    """For a type whose instances stand for something outside of them, and so never count as changed."""
    for base in kind.__mro__:
        if reducer := _HANDLES.get(f"{base.__module__}.{base.__name__}"):
            return reducer
    if issubclass(
        kind, io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.BufferedRandom | io.FileIO
    ):
        return _file
    return None


def value_reducer(kind: type) -> Reducer | None:
    """For a type whose instances can change, and whose own pickle is missing or loses something."""
    return _array_subclass if _is_array_subclass(kind) else _VALUES.get(id(kind))


def _is_array_subclass(kind: type) -> bool:
    """Whether it has attributes, and leaves its pickling to NumPy, which drops them."""
    base = getattr(kind.__reduce__, "__objclass__", object)
    return (
        (base.__module__, base.__name__) == ("numpy", "ndarray")
        and kind.__reduce_ex__ is base.__reduce_ex__
        and all(it is base or not str(it.__module__).startswith("numpy") for it in kind.__mro__)
        and kind is not base
    )


def _array_subclass(array: Any) -> Reduction:
    make, arguments, state = array.__reduce__()
    return make, arguments, (state, classes.instance_state(array)), None, None, _fill_array


def _fill_array(array: Any, state: tuple[object, dict[str, Any]]) -> None:
    classes.native_base(type(array)).__setstate__(array, state[0])
    classes.set_instance_state(array, state[1])


def shared_memory(value: Any) -> Reducer | None:
    """For a `ctypes` object or an array whose memory other processes can see."""
    if type(value).__name__ in ("ndarray", "memmap"):
        return _shared_array if value.base is not None and _shared_owner(value) is not None else None
    if hasattr(type(value), "_b_base_") and "_wrapper" in (classes.instance_dict(value) or ()):
        return _as_multiprocessing_does
    return None


class _Spawner:
    """Poses as a `Popen` of `multiprocessing`, which pickles its locks and queues only while it has one."""

    @staticmethod
    def duplicate_for_child(number: int) -> int:
        return number

    @staticmethod
    def DupFd(number: int) -> object:
        from kaon._mirror import host

        vars(_pickling).setdefault("shared", []).append(number)
        return host.Descriptor(number)


@contextlib.contextmanager
def spawning() -> Iterator[list[int]]:
    """Gives the descriptors that are shared meanwhile."""
    shared = _pickling.shared = list[int]()
    context = sys.modules.get("multiprocessing.context")
    if context is None:
        yield shared
        return
    before = context.get_spawning_popen()
    context.set_spawning_popen(_Spawner)
    try:
        yield shared
    finally:
        context.set_spawning_popen(before)


def _as_multiprocessing_does(value: Any) -> Any:
    reducer = sys.modules["multiprocessing.reduction"].ForkingPickler._extra_reducers.get(type(value))
    return reducer(value) if reducer else value.__reduce_ex__(5)


def _semaphore(value: Any) -> Reduction:
    from kaon._mirror import host

    return _make_semaphore, (type(value), host.Semaphore(value))


def _make_semaphore(kind: type, remote: object) -> object:
    value: Any = object.__new__(kind)
    value._semlock = remote
    value._make_methods()
    return value


def _file(value: Any) -> Reduction:
    is_text = isinstance(value, io.TextIOWrapper)
    buffered = value.buffer if is_text else value
    raw = getattr(buffered, "raw", buffered)
    text = (
        (value.encoding, value.errors, text_files.newline(value), value.line_buffering) if is_text else None
    )
    if not isinstance(raw, io.FileIO):
        raise TypeError(f"cannot pickle a {type(value).__name__} over a {type(raw).__name__}")
    if raw.closed:
        return _closed_file, (raw.name, text is not None)
    path, position = os.readlink(f"/proc/self/fd/{raw.fileno()}"), None
    if not raw.writable() and raw.seekable():
        # It is where the script has read to, which is behind what the buffer has.
        position = text_files.position(value) if is_text else value.tell()
    mode = getattr(value, "mode", raw.mode)
    arguments = (
        _Spawner.DupFd(raw.fileno()),
        path,
        raw.name,
        raw.mode,
        mode,
        buffered is not raw,
        text,
        position,
    )
    return _open_file, arguments


def _open_file(
    descriptor: Any,
    path: str,
    name: object,
    raw_mode: str,
    mode: str,
    is_buffered: bool,
    text: tuple[str, str, str | None, bool] | None,
    position: int | None,
) -> object:
    if position is not None and os.path.isfile(path):
        number = os.open(path, os.O_RDONLY)
    else:
        number = descriptor.detach()
    file: Any = open(number, raw_mode, -1 if is_buffered else 0)  # noqa: SIM115
    getattr(file, "raw", file).name = name
    if text is not None:
        file = io.TextIOWrapper(file, *text)
        file.mode = mode
    if position is not None:
        file.seek(position)
    return file


def _closed_file(name: object, is_text: bool) -> object:
    with open(os.devnull, "r" if is_text else "rb") as file:
        getattr(file, "buffer", file).raw.name = name  # type: ignore[union-attr]
    return file


def _socket(value: Any) -> Reduction:
    return _open_socket, (_Spawner.DupFd(value.fileno()), value.gettimeout())


def _open_socket(descriptor: Any, timeout: float | None) -> object:
    import socket

    opened = socket.socket(fileno=descriptor.detach())
    opened.settimeout(timeout)
    return opened


def _address(buffer: Any) -> int:
    import ctypes

    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def _shared_file(address: int) -> tuple[int, int, int, int] | None:
    """The descriptor, offset, length and address of the shared mapping of a file that holds this address."""
    with open("/proc/self/maps") as maps:
        for span, rights, offset, _, inode, *_ in map(str.split, maps):
            start, end = (int(it, 16) for it in span.split("-"))
            if start <= address < end and rights.endswith("s"):
                for number in map(int, os.listdir("/proc/self/fd")):
                    with contextlib.suppress(OSError):
                        if os.fstat(number).st_ino == int(inode):
                            return number, int(offset, 16), end - start, start
    return None


def _mapping(value: Any) -> Reduction:
    with memoryview(value) as view:
        found = None if view.readonly else _shared_file(_address(view))
    if found is None:
        return _private_mapping, (value[:], value.tell())
    return _open_mapping, (_Spawner.DupFd(found[0]), found[1], len(value))


def _private_mapping(content: bytes, position: int) -> object:
    import mmap

    mapping = mmap.mmap(-1, len(content))
    mapping.write(content)
    mapping.seek(position)
    return mapping


def _open_mapping(descriptor: Any, offset: int, length: int) -> Any:
    import mmap

    with open(descriptor.detach(), "rb", 0) as file:
        return mmap.mmap(file.fileno(), min(length, os.fstat(file.fileno()).st_size - offset), offset=offset)


def _shared_owner(array: Any) -> object:
    """The mapping or the `ctypes` object under an array that can be written to, if that may be shared."""
    owner = array
    while (under := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = under
    is_shared = type(owner).__name__ == "mmap" or shared_memory(owner) is _as_multiprocessing_does
    return owner if is_shared and array.flags.writeable and getattr(array, "mode", None) != "c" else None


def _shared_array(array: Any) -> Any:
    address = array.__array_interface__["data"][0]
    found = _shared_file(address)
    if found is None:
        return array.__reduce_ex__(5)
    number, offset, length, start = found
    layout = (array.shape, array.dtype, address - start, array.strides)
    return _open_array, (
        _Spawner.DupFd(number),
        offset,
        length,
        type(array),
        layout,
        getattr(array, "__dict__", {}).get("filename"),
    )


def _open_array(
    descriptor: Any, offset: int, length: int, kind: Any, layout: tuple[Any, ...], file: object
) -> object:
    import numpy

    mapping = _open_mapping(descriptor, offset, length)
    make: Any = numpy.ndarray.__new__
    array = make(kind, *layout[:2], mapping, *layout[2:])
    if isinstance(array, numpy.memmap):
        vars(array).update(_mmap=mapping, filename=file, offset=offset + layout[2], mode="r+")
    return array


def _database(value: Any) -> Reduction:
    file = next(row[2] for row in type(value).cursor(value).execute("pragma database_list"))
    script = None if file else "\n".join(value.iterdump())
    return _open_database, (file, script, value.isolation_level, value.row_factory, value.text_factory)


def _open_database(file: str, script: str | None, isolation_level: Any, rows: Any, texts: Any) -> object:
    import sqlite3

    if file and not os.path.exists(file):
        raise FileNotFoundError(f"the database {file} is not on this agent")
    connection = sqlite3.connect(file or ":memory:", isolation_level=isolation_level)
    connection.executescript(script or "")
    connection.row_factory, connection.text_factory = rows, texts
    return connection


def _cursor(value: Any) -> Reduction:
    if value.description is not None:
        raise TypeError("cannot pickle a cursor that holds the result of a query")
    return _open_cursor, (type(value), value.connection, value.row_factory, value.arraysize)


def _open_cursor(kind: type, connection: Any, rows: Any, size: int) -> object:
    cursor = connection.cursor(kind)
    cursor.row_factory, cursor.arraysize = rows, size
    return cursor


def _csv_writer(value: Any) -> Reduction:
    [write] = (it for it in gc.get_referents(value) if callable(it) and not isinstance(it, type))
    return _make_csv_writer, (write, _csv_options(value))


def _csv_reader(value: Any) -> Reduction:
    [lines] = (it for it in gc.get_referents(value) if isinstance(it, Iterator))
    return _make_csv_reader, (lines, value.line_num, _csv_options(value))


def _make_csv_reader(lines: Iterator[str], line_number: int, options: dict[str, Any]) -> object:
    # Only reading advances `line_num`, so it first reads that many empty lines.
    padded = itertools.chain(itertools.repeat("", line_number), lines) if line_number else lines
    reader = names.find("csv", "reader")(padded, **options)
    for _ in range(line_number):
        next(reader)
    return reader


def _csv_options(value: Any) -> dict[str, Any]:
    return {name: getattr(value.dialect, name) for name in dir(value.dialect) if not name.startswith("_")}


def _make_csv_writer(write: object, options: dict[str, Any]) -> object:
    return names.find("csv", "writer")(types.SimpleNamespace(write=write), **options)


def _dict_view(view: object) -> Reduction:
    """It stays a view of the same dict."""
    return DICT_VIEWS[type(view)], tuple(gc.get_referents(view))


def _thread_local(value: threading.local) -> Reduction:
    return classes.make_instance, (type(value), ()), dict(vars(value)), None, None, _fill_thread_local


def _fill_thread_local(value: threading.local, state: dict[str, Any]) -> None:
    vars(value).update(state)


def _context_variable(value: "contextvars.ContextVar[Any]") -> Reduction:
    default, current = {}, []
    with contextlib.suppress(LookupError):
        default["default"] = contextvars.Context().run(value.get)
    if value in contextvars.copy_context():
        current.append(value.get())
    return _make_context_variable, (value.name, default, current)


def _make_context_variable(name: str, default: dict[str, Any], current: list[Any]) -> object:
    variable: contextvars.ContextVar[Any] = contextvars.ContextVar(name, **default)
    for value in current:
        variable.set(value)
    return variable


def _weak_reference(value: "weakref.ref[Any]") -> Reduction:
    return _make_weak_reference, (value(),)


def _make_weak_reference(target: object) -> object:
    return weakref.ref(set() if target is None else target)


def _thread_pool(value: Any) -> Reduction:
    return type(value), (value._max_workers, value._thread_name_prefix)


def _count(value: "itertools.count[Any]") -> Reduction:
    """Python 3.14 no longer pickles it."""
    import ast

    return itertools.count, ast.literal_eval(f"({repr(value).partition('(')[2][:-1]},)")


def _generator(value: Any) -> Reduction:
    """One that has not started is a call that is yet to be made."""
    import inspect

    if inspect.getgeneratorstate(value) != inspect.GEN_CREATED:
        raise TypeError("cannot pickle a generator that has started")
    code, variables = value.gi_code, dict(value.gi_frame.f_locals)
    cells = tuple(
        types.CellType(variables[it]) if it in variables else types.CellType() for it in code.co_freevars
    )
    function = types.FunctionType(code, value.gi_frame.f_globals, closure=cells)
    keywords_end = code.co_argcount + code.co_kwonlyargcount
    starred = (variables[name] for name in code.co_varnames[keywords_end:])
    args = [variables[name] for name in code.co_varnames[: code.co_argcount]]
    args += next(starred) if code.co_flags & inspect.CO_VARARGS else ()
    kwargs = {name: variables[name] for name in code.co_varnames[code.co_argcount : keywords_end]}
    kwargs |= next(starred) if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return _call, (function, args, kwargs)


def _call(function: Any, args: list[Any], kwargs: dict[str, Any]) -> object:
    return function(*args, **kwargs)


def _json_scanner(value: Any) -> Reduction:
    fields = ("strict", "object_hook", "object_pairs_hook", "parse_float", "parse_int", "parse_constant")
    return _make_json_scanner, ({name: getattr(value, name) for name in fields},)


def _make_json_scanner(fields: dict[str, Any]) -> object:
    return names.find("_json", "make_scanner")(types.SimpleNamespace(**fields))


def _refuse(value: object) -> Reduction:
    return Unavailable, (f"a {type(value).__name__} belongs to the process that made it",)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


_HANDLES: dict[str, Reducer] = {
    _name(type(threading.Lock())): lambda _: (_make_lock, ()),
    _name(type(threading.RLock())): lambda _: (threading.RLock, ()),
    _name(threading.local): _thread_local,
    _name(threading.Thread): _refuse,
    "_queue.SimpleQueue": lambda value: (type(value), ()),
    _name(futures.Future): _refuse,
    _name(futures.Executor): _refuse,
    _name(logging.Logger): lambda value: _logger(value),
    _name(logging.Handler): logs.reduce_handler,
    "concurrent.futures.thread.ThreadPoolExecutor": _thread_pool,
    "kaon._client.Client": _refuse,
    "kaon._future.Future": lambda _: (Unavailable, ("a future must be one of the call's arguments",)),
    "multiprocessing.pool.Pool": _refuse,
    "multiprocessing.pool.ApplyResult": _refuse,
    "multiprocessing.process.BaseProcess": _refuse,
    "multiprocessing.util.Finalize": _refuse,
    "multiprocessing.synchronize.SemLock": _semaphore,
    **dict.fromkeys(
        (
            f"multiprocessing.{name}"
            for name in (
                "connection.Connection",
                "heap.Arena",
                "managers.BaseProxy",
                "queues.Queue",
                "queues.SimpleQueue",
                "shared_memory.SharedMemory",
                "shared_memory.ShareableList",
                "sharedctypes.SynchronizedBase",
                "synchronize.Barrier",
                "synchronize.Condition",
            )
        ),
        _as_multiprocessing_does,
    ),
    "random.SystemRandom": lambda value: (type(value), ()),
    "_json.Scanner": _json_scanner,
    _name(types.GeneratorType): _generator,
    "mmap.mmap": _mapping,
    "socket.socket": _socket,
    "ssl.SSLSocket": _refuse,
    "sqlite3.Connection": _database,
    "sqlite3.Cursor": _cursor,
    "_csv.reader": _csv_reader,
    "_csv.writer": _csv_writer,
}

_VALUES: dict[int, Reducer] = {
    **dict.fromkeys(map(id, DICT_VIEWS), _dict_view),
    id(contextvars.ContextVar): _context_variable,
    id(weakref.ref): _weak_reference,
    id(itertools.count): _count,
    id(struct.Struct): lambda value: (struct.Struct, (value.format,)),
    id(memoryview): lambda value: (_make_view, (bytearray(value), value.format, value.shape)),
    id(re.Match): lambda value: (re.Pattern.search, (value.re, value.string, value.start(), value.endpos)),
}


def _make_lock() -> object:
    return threading.Lock()


def _make_view(content: bytearray, format: Any, shape: tuple[int, ...]) -> memoryview:
    return memoryview(content).cast(format, shape)


def _get_logger_as(kind: type[logging.Logger], name: str) -> logging.Logger:
    logger = logging.getLogger(name)
    logger.__class__ = kind
    return logger


def _logger(value: logging.Logger) -> Any:
    is_registered = logging.root.manager.loggerDict.get(value.name) is value
    if is_registered and type(value) is not logging.Logger:
        # `logging.setLoggerClass` made it. The standard attributes are sent by `logs`.
        standard = {*vars(logging.Logger("")), "manager"}
        added = {name: it for name, it in vars(value).items() if name not in standard}
        return _get_logger_as, (type(value), value.name), added
    if value is logging.root or is_registered:
        return logging.getLogger, () if value is logging.root else (value.name,)
    return reducers.with_state(classes.make_instance, (type(value), ()), value)
