"""What describes the tasks of a job, or of a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from kaon import _flags
from kaon._flags import Flags, Row
from kaon._keywords import SourceFlags
from kaon._values import Word

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TaskFlags(SourceFlags, total=False):
    """The flags of `kaon submit` that describe tasks, and `inputs`."""

    inputs: Iterable[Word] | Iterable[Row] | None
    param: Mapping[str, Iterable[Word]] | None


class Step:
    """A job within a graph.

    Args:
        after: The steps of which every task must succeed first.
        after_each: The steps in which, for each task, the one of the same index must. A step that names no
            tasks gets those of the first.
        after_any: The steps that must end first, in any way.
        flags: As for `Client.submit`.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[Word] | str = (),
        *,
        after: "Iterable[Step | str] | Step | str" = (),
        after_each: "Iterable[Step | str] | Step | str" = (),
        after_any: "Iterable[Step | str] | Step | str" = (),
        **flags: "Unpack[TaskFlags]",
    ) -> None:
        self.name = name
        self.after = _names(after)
        self.after_each = _names(after_each)
        self.after_any = _names(after_any)
        self._flags = describe(command, flags)

    def __repr__(self) -> str:
        return f"<kaon.Step {self.name}>"


def describe(command: Sequence[Word] | str, given: TaskFlags) -> Flags:
    for unknown in given.keys() - TaskFlags.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {unknown!r}; help(kaon.TaskFlags) lists them")
    flags = _flags.of_command(command, given)._replace(params=_flags.params(given.get("param")))
    return _flags.with_inputs(flags, given.get("inputs"))


def _names(steps: Iterable[Step | str] | Step | str) -> list[str]:
    each = [steps] if isinstance(steps, Step | str) else steps
    return [step.name if isinstance(step, Step) else step for step in each]
