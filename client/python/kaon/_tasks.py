"""What describes the tasks of a job, or of a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypedDict

from kaon import _flags
from kaon._flags import MOST_TASKS, Environment, Flags, Resources, Row, Text, Time, Word

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TaskFlags(TypedDict, total=False):
    """The flags of `kaon submit` that describe tasks, and `inputs`."""

    count: int | None
    array: str | range | None
    inputs: Iterable[Word] | Iterable[Row] | None
    lines: Text | None
    null: bool
    csv: Text | None
    jsonl: Text | None
    param: Mapping[str, Iterable[Word]] | None
    shell: bool
    cpus: float | str
    mem: int | str | None
    resources: Resources | None
    env: Environment | None
    clean_env: bool
    cwd: Text | None
    stdout: Text | None
    stderr: Text | None
    send: Iterable[Text] | Text
    image: str | None
    volumes: Iterable[Text]
    on: Iterable[str] | str
    ports: int
    pids: int | None
    revocable: bool
    preemptible: bool
    priority: int
    exclusive: bool
    timeout: Time | None
    kill_grace: Time | None
    retries: int
    max_failures: int | None
    jobs: int | None
    at_most_once: bool


class Step:
    """A job within a graph.

    Args:
        after: The steps of which every task must succeed first.
        after_each: The steps in which, for each task, the one of the same index must. A step that names no
            tasks gets those of the first.
        flags: As for `Client.submit`.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[Word] | str = (),
        *,
        after: "Iterable[Step | str] | Step | str" = (),
        after_each: "Iterable[Step | str] | Step | str" = (),
        **flags: "Unpack[TaskFlags]",
    ) -> None:
        self.name = name
        self.after = _names(after)
        self.after_each = _names(after_each)
        self._flags = describe(command, flags)

    def __repr__(self) -> str:
        return f"<kaon.Step {self.name}>"


def describe(command: Sequence[Word] | str, given: TaskFlags) -> Flags:
    for unknown in given.keys() - TaskFlags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown!r}; help(kaon.TaskFlags) lists them")
    common = _flags.shared(
        (),
        given.get("cpus", 1),
        given.get("mem"),
        given.get("resources"),
        given.get("env"),
        given.get("cwd"),
        given.get("image"),
        given.get("volumes", ()),
        given.get("on", ()),
        given.get("timeout"),
        given.get("retries", 0),
        _flags.whole("jobs", given.get("jobs")),
    )
    launch = _flags.of_command(
        command, given.get("shell", False), given.get("ports", 0), given.get("pids"), common
    )
    array, priority = given.get("array"), given.get("priority")
    flags = launch._replace(
        count=_flags.whole("count", given.get("count"), least=0, most=MOST_TASKS),
        array=_array(array) if isinstance(array, range) else array,
        lines=_flags.path(given.get("lines")),
        null=bool(given.get("null")),
        csv=_flags.path(given.get("csv")),
        jsonl=_flags.path(given.get("jsonl")),
        params=_flags.params(given.get("param")),
        stdout=_flags.path(given.get("stdout")),
        stderr=_flags.path(given.get("stderr")),
        send=_flags.paths(given.get("send", ())),
        preemptible=bool(given.get("preemptible")),
        kill_grace=_flags.duration(given.get("kill_grace")),
        priority=_flags.priority(priority),
        clean_env=bool(given.get("clean_env")),
        max_failures=_flags.whole("max_failures", given.get("max_failures"), most=MOST_TASKS),
        at_most_once=bool(given.get("at_most_once")),
        revocable=bool(given.get("revocable")),
        exclusive=bool(given.get("exclusive")),
    )
    return _flags.with_inputs(flags, given.get("inputs"))


def _names(steps: Iterable[Step | str] | Step | str) -> list[str]:
    each = [steps] if isinstance(steps, Step | str) else steps
    return [step.name if isinstance(step, Step) else step for step in each]


def _array(indexes: range) -> str:
    if not indexes:
        raise ValueError("array is an empty range; use count=0 for a job with no task")
    return f"{indexes[0]}-{indexes[-1]}:{indexes.step}"
