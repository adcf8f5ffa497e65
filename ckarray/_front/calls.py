"""The way of every call: its arrays and options give a signature, which finds or builds the Job that runs it."""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from .._plan.family import Config
from .._problem import dtypes
from .._problem.problems import Fused, Problem
from .._problem.views import VECTOR_BYTES, Shape, View
from ..epilogue._trace import NO_EPILOGUE, NUMBER_KINDS, Entry, Trace, as_number
from . import intake, methods
from .homes import HOMES, HOST, Home, Runner

MAX_DS = 16
_MAX_JOBS = 1024


@dataclass(frozen=True)
class Call:
    """A call with views in place of its arrays: all that its Problem may depend on."""

    operands: tuple[View, ...]
    ds: tuple[View | int, ...]  # for a scalar, its kind
    out: View | None
    entries: tuple[Entry, ...]  # the traced epilogue
    result: int
    free_slot: int  # where the first new array goes

    def destination(self, shape: Shape, dtype: np.dtype) -> View:
        """`out`, once it is known to fit, or a new array."""
        if self.out is None:
            if math.prod(shape) * dtype.itemsize >= 1 << 62:
                raise ValueError(f"the result would have shape {shape}, which is too large for any memory")
            return View.contiguous(self.free_slot, dtype, shape)
        if self.out.shape != shape:
            raise ValueError(f"out has shape {self.out.shape}, but the result has shape {shape}")
        extent = self.out.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.out.strides), shape, strict=True)):
            if length > 1 and stride < extent and self.out.size:
                raise ValueError(f"out must be writable, but its elements overlap (strides {self.out.strides})")
            extent += (length - 1) * stride
        return self.out

    def asked_dtype(self, out_dtype: Any, value: np.dtype) -> np.dtype | None:
        """The result's dtype, if `out` or `out_dtype` fixes it. It must be able to take a `value`."""
        if self.out is None and out_dtype is None:
            return None
        if self.out is not None and out_dtype is not None:
            raise TypeError(f"out fixes the result's dtype, so out_dtype={out_dtype!r} cannot go with it")
        name, asked = ("out_dtype", out_dtype) if self.out is None else ("out", self.out.dtype)
        dtype = dtypes.supported(name, asked)
        if dtypes.kind(value) == dtypes.COMPLEX != dtypes.kind(dtype):
            raise TypeError(f"the value is {value}, so {name} must be complex, not {dtype}; or take abs() or .real")
        return dtype


class Description(NamedTuple):
    problem: Problem
    results: tuple[View, ...]  # as the user sees them


class Request(NamedTuple):
    """What a public function was given. `describe(call, **options)` checks it and states its Problem."""

    describe: Callable[..., Description]
    operands: dict[str, Any]
    options: dict[str, Any]
    out: Any = None
    ds: Sequence[Any] = ()
    trace: Trace = NO_EPILOGUE
    gather: Callable[[Any, Any], dict[str, Any]] | None = None  # gives `operands`, where the second is a list of them
    own_dtypes: bool = False  # an operand that is a list does not take the dtype of another


class Binding:
    """A request's arrays, in the order of their slots, with the signature that they give it."""

    __slots__ = ("addresses", "arrays", "home", "kinds", "layouts", "numbers", "request")

    def __init__(self, request: Request) -> None:
        arrays = [*request.operands.values()]
        numbers = []
        kinds: list[int | None] = []
        for d in request.ds:
            number = None if type(d) in HOMES else as_number(d)
            if number is None:
                arrays.append(d)
                kinds.append(None)
            else:
                numbers.append(number)
                kinds.append(NUMBER_KINDS[type(number)])
        if request.out is not None:
            arrays.append(request.out)
        self.request, self.kinds, self.numbers = request, tuple(kinds), [*numbers, *request.trace.numbers]
        homes = {HOMES[type(array)](array) if type(array) in HOMES else None for array in arrays}
        home = homes.pop()
        if homes or home is None:
            home, arrays = intake.take(self.names(), arrays, 0 if request.own_dtypes else len(request.operands))
        if request.out is not None and isinstance(arrays[-1], np.ndarray) and not arrays[-1].flags.writeable:
            raise ValueError("out must be writable, but it is read-only")
        self.home: Home = home
        self.arrays = arrays
        self.addresses = [*map(home.address, arrays)]
        self.layouts = tuple([(array.dtype, array.shape, array.strides) for array in arrays])

    def names(self) -> list[str]:
        ds = [f"ds[{place}]" for place, kind in enumerate(self.kinds) if kind is None]
        return [*self.request.operands, *ds, *["out"] * (self.request.out is not None)]

    def signature(self) -> tuple[Any, ...]:
        """Of the arrays alone."""
        offsets = tuple([address % VECTOR_BYTES for address in self.addresses])
        return self.home, self.layouts, offsets, self.kinds, self.request.out is None

    def call(self) -> Call:
        views = []
        for slot, (name, (dtype, shape, strides)) in enumerate(zip(self.names(), self.layouts, strict=True)):
            if not dtype.isnative and self.home is not HOST:
                raise TypeError(
                    f"{name} has dtype {dtype}, in the foreign byte order; swap it before it goes to the GPU"
                )
            alignment = math.gcd(self.addresses[slot], VECTOR_BYTES)
            views.append(View(slot, dtypes.supported(name, dtype), shape, strides, slot_alignment=alignment))
        request, count = self.request, len(self.request.operands)
        arrays = iter(views[count:])
        ds = tuple(next(arrays) if kind is None else kind for kind in self.kinds)
        return Call(tuple(views[:count]), ds, next(arrays, None), *request.trace[:2], len(views))


class Job:
    """A checked, planned and compiled call, good for any arrays with its signature. It keeps none of them."""

    def __init__(self, binding: Binding, config: Config | None = None) -> None:
        call = binding.call()
        self.problem, self.results = binding.request.describe(call, **binding.request.options)
        self.home, self.config = binding.home, config
        self._new = [(view.shape, view.dtype) for view in self.results if view.slot >= call.free_slot]
        self._numbers = self.problem.epilogue.numbers if isinstance(self.problem, Fused) else []
        self._hazards = _hazards(call)
        self._check_numbers(binding.numbers)
        methods.check(self.problem)
        if self.home.misses_fft(self.problem):
            methods.suggest_auto()
        with self.home.current():
            self.runner = self.home.prepare(self.problem, config)

    @functools.cached_property
    def _aliased_runner(self) -> Runner:
        return self.home.prepare(replace(self.problem, aliased=True), self.config)

    def _check_numbers(self, numbers: Sequence[Any]) -> None:
        for _, dtype, (source,) in self._numbers:
            try:
                dtype.type(numbers[source])
            except OverflowError:
                raise ValueError(
                    f"the number {numbers[source]}, in ds or the epilogue, does not fit the epilogue's {dtype}; "
                    "give it as a float, or as an int64 array in ds"
                ) from None

    def runner_for(self, addresses: Sequence[int]) -> Runner:
        for slot, low, high, harmless in self._hazards:
            distance = addresses[slot] - addresses[-1]
            if low < distance < high and distance != harmless:
                with self.home.current():
                    return self._aliased_runner
        return self.runner

    def run(self, binding: Binding) -> tuple[Any, Any]:
        """The result, and the workspace that was used."""
        home, arrays, addresses, out = self.home, binding.arrays, binding.addresses, binding.request.out
        if self._numbers:
            self._check_numbers(binding.numbers)
        runner = self.runner_for(addresses)
        results = [] if out is None else [out]
        with home.current():
            for shape, dtype in self._new:
                results.append(home.empty(shape, dtype))
                arrays.append(results[-1])
                addresses.append(home.address(results[-1]))
            workspace = runner(arrays, addresses, binding.numbers)
        return (results[0] if len(results) == 1 else tuple(results)), workspace


def _hazards(call: Call) -> list[tuple[int, int, int, int | None]]:
    """For each input: its slot, the open range of distances from `out` at which they overlap, and a harmless one."""
    hazards, out = [], call.out
    for view in (*call.operands, *call.ds):
        if out and out.size and isinstance(view, View) and view.size:
            # Each element of such a d is read once, by the thread that then writes it.
            twin = view in call.ds and _walk(view) == _walk(out)
            hazards.append((view.slot, out.span[0] - view.span[1], out.span[1] - view.span[0], 0 if twin else None))
    return hazards


def _walk(view: View) -> tuple[int, View]:
    """Equal for views that put each element at the same distance."""
    return view.dtype.itemsize, View(0, dtypes.UINT8, view.shape, view.strides).broadcast_to(view.shape)


def check_ds(ds: Any) -> None:
    if not isinstance(ds, (list, tuple)):
        raise TypeError(f"ds must be a list or tuple, such as ds=[bias], not {type(ds).__name__}")
    if len(ds) > MAX_DS:
        raise ValueError(f"ds has {len(ds)} entries, and the limit is {MAX_DS}")


_jobs: dict[tuple[Any, ...], Job] = {}
_jobs_lock = threading.Lock()


def _run(request: Request) -> Any:
    binding = Binding(request)
    # The options' repr is quick, takes lists, and tells 1 from 1.0 and True, which a hash would not.
    key = request.describe, repr([*request.options.values()]), request.trace[:2], binding.signature()
    job = _jobs.get(key)
    if job is None:
        job = Job(binding)
        with _jobs_lock:
            if len(_jobs) >= _MAX_JOBS:
                del _jobs[next(iter(_jobs))]
            _jobs[key] = job
    return job.run(binding)[0]


P = ParamSpec("P")
REQUESTS: dict[Callable[..., Any], Callable[..., Request]] = {}


def operation(request: Callable[P, Request]) -> Callable[P, Any]:
    """Makes a public function of one that only gathers its arguments; `plan` finds the latter in REQUESTS."""

    @functools.wraps(request)
    def function(*args: P.args, **options: P.kwargs) -> Any:
        return _run(request(*args, **options))

    function.__signature__ = inspect.signature(request).replace(return_annotation=Any)  # type: ignore[attr-defined]
    REQUESTS[function] = request
    return function
