"""`fuse`: traces a NumPy function at every call, and runs the job that its tape finds or builds."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from .._front import calls, intake
from .._front.devices import DEVICE_OF, HOST
from .._front.plans import PLAN_MAKERS, Plan
from . import aliases, cupy_functions
from .array import TracedArray
from .tape import Tape

if TYPE_CHECKING:
    from .job import FusedJob

P = ParamSpec("P")
_NEVER_TRACED = {int, float, complex, bool, str, type(None), np.ndarray}

DEVICE_OF[TracedArray] = lambda array: array.tape.device


class Trace:
    """One call. With no GPU array among the arguments, or inside another fused function, it has no tape."""

    key: tuple[Any, ...]
    results: tuple[int, ...]  # the entries of the distinct arrays that it returned
    _places: list[int]  # of each array that it returned, among `results`
    _tuple: type | None

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        options: dict[str, Any],
        captured: list[Any] | None = None,
        may_write: bool = True,
    ) -> None:
        """If a graph records the call, a plan's `captured` is given what the graph will go on using."""
        self.tape: Tape | None = None
        self._is_nested, self._captured = False, captured
        self._exposed = aliases.exposed_arrays(function, (*args, *options.values())) if may_write else []
        self.untraced = 0  # the arguments that overlap one of those
        args, options = (*map(self._traced, args),), options and self._traced(options)
        if self._is_nested or (tape := self.tape) is None:
            self.tape = None
            return
        with tape.device.current(), calls.tracing(), cupy_functions.Opening():
            returned = function(*args, **options)
        self._tuple = type(returned) if isinstance(returned, tuple) else None
        distinct: dict[int, tuple[int, TracedArray]] = {}  # each is kept, so that no other gets its id
        self.results, self._places = (), []
        for each in returned if self._tuple else [returned]:
            array = tape.array("a result", each, is_constant=True)
            if id(array) not in distinct:
                distinct[id(array)] = len(distinct), array
                self.results += (array.index,)
            self._places.append(distinct[id(array)][0])
        self.key = tape.device, self.results, *tape.entries

    def _traced(self, value: Any) -> Any:
        kind = type(value)
        if kind in _NEVER_TRACED:
            return value
        if kind in (tuple, list, dict) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            given = [*value.values()] if kind is dict else value
            items = [*map(self._traced, given)]
            if all(item is own for item, own in zip(items, given, strict=True)):
                return value
            return dict(zip(value, items, strict=True)) if kind is dict else getattr(kind, "_make", kind)(items)
        self._is_nested |= kind is TracedArray
        if kind is TracedArray or (kind not in DEVICE_OF and not intake.is_on_gpu(value)):
            return value
        array = intake.as_array("an argument", value)
        if (device := DEVICE_OF[type(array)](array)) is HOST:
            return value
        self.tape = self.tape or Tape(device, is_planned=self._captured is not None)
        if self._exposed and aliases.overlaps_any(array, self._exposed):
            self.untraced += 1
            return array
        return self.tape.input("an argument", array)

    def new_job(self) -> "FusedJob":
        from .job import FusedJob  # with it come the planner and the runtime

        assert self.tape
        with self.tape.device.current():
            return FusedJob(self.tape, self.results)

    def run(self, job: "FusedJob") -> Any:
        assert self.tape
        device, captured = job.device, self._captured
        if not device.is_current():
            with device.current():
                return self.run(job)
        if (capturing := device.is_capturing()) and captured is None:
            calls.keep_for_graphs(job, job.workspace_bytes)
        results, workspaces = job.run(self.tape)
        if capturing and captured is not None:
            captured.append((job, *map(device.kept_for_graph, workspaces)))
            captured += [(snapshot, device.kept_for_graph(memory)) for snapshot, memory in self.tape.copies]
        if self._tuple is None:
            return results[0]
        return getattr(self._tuple, "_make", tuple)([results[place] for place in self._places])


def fuse(function: Callable[P, Any]) -> Callable[P, Any]:
    """Run a NumPy function as few GPU kernels.

    The function is traced at every call, so the numbers and arrays that it closes over may change. On NumPy arrays it
    is simply called.

    Parameters
    ----------
    function : callable
        It returns an array or a tuple of them. It may use NumPy's pointwise functions, views, `@`, reductions and
        short sorts, and ckarray's own products, filters and poolings.

    Returns
    -------
    callable
        With the same arguments, and results of the same shapes and dtypes, whose values differ only by rounding.

    Examples
    --------
    >>> import numpy as np, ckarray as ck
    >>> nearest = ck.fuse(lambda x, c: ((c * c).sum(1) - 2 * (x @ c.T)).argmin(1))
    >>> nearest(np.array([[0.0, 1.0], [5.0, 5.0]]), np.array([[4.0, 4.0], [0.0, 0.0]]))
    array([1, 0])
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, not {function!r}")

    @functools.wraps(function)
    def fused(*args: P.args, **options: P.kwargs) -> Any:
        trace = Trace(function, args, options)
        return function(*args, **options) if trace.tape is None else trace.run(calls.cached(trace.key, trace.new_job))

    PLAN_MAKERS[fused] = functools.partial(FusedPlan, function)
    return fused


class FusedPlan(Plan):
    """A fused function's plan, which is called as the function is. It keeps what graphs go on using."""

    candidates = ()
    _key: tuple[Any, ...] | None
    _planned: "FusedJob | None"

    def __init__(
        self, function: Callable[..., Any], owner: tuple[Any, ...], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        self._function, self._captured = functools.partial(function, *owner), []
        self._key, self._planned, self.workspace_bytes, self.kernels = None, None, 0, ()
        self._text = "the function itself, on the CPU (NumPy)"
        if not (trace := Trace(self._function, args, options)).tape:
            return
        self._key, self._planned = trace.key, trace.new_job()
        snapshots = [snapshot for snapshot, _ in trace.tape.copies]
        copied_bytes = sum(snapshot.nbytes for snapshot in snapshots)
        self.workspace_bytes = self._planned.workspace_bytes + copied_bytes
        self.kernels = tuple(kernel for each in snapshots for kernel in each.kernels) + self._planned.kernels
        lines = self._planned.text()
        if trace.untraced:
            lines.append(f"  arguments left untraced, since the function may write into them: {trace.untraced}")
        if snapshots:
            lines.append(f"  copies of untraced arrays, made first: {len(snapshots)}, of {copied_bytes} bytes in all")
        self._text = "\n".join(lines + [f"  workspace: {self.workspace_bytes} bytes"] * bool(self.workspace_bytes))

    def __str__(self) -> str:
        return self._text

    def __call__(self, *args: Any, **options: Any) -> Any:
        trace = Trace(self._function, args, options, self._captured)
        if trace.tape is None:
            return self._function(*args, **options)
        job = self._planned if trace.key == self._key else None
        return trace.run(job or calls.cached(trace.key, trace.new_job))
