"""The path of every call: its arrays and options give a signature, which finds or builds the Job that runs it."""

import contextlib
import functools
import inspect
import math
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .._problem import dtypes
from .._problem.descriptors import ConvParam, GemmParam, PoolParam
from .._problem.kept import Kept
from .._problem.pooling import Footprint, Pooling
from .._problem.problems import Fused, Problem
from .._problem.program import Node
from .._problem.views import VECTOR_BYTES, Shape, View
from ..epilogue._trace import NO_EPILOGUE, NUMBER_KINDS, Entry, Trace, as_number
from . import devices, intake, methods, tensors
from .devices import DEVICE_OF, HOST, AnyDevice, Host, Runner
from .intake import Upload

if TYPE_CHECKING:
    from .._plan.family import Config

T = TypeVar("T")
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
    lists: tuple[int, ...] = ()  # the slots of lists that count as another operand's dtype
    shares_start: bool = False  # the first two arrays have one dtype, and their first elements are the same one

    def as_stored(self, view: View, accumulator: np.dtype) -> View:
        """A list's floating dtype only decides the result's. Its values are rounded no further than the sum is."""
        kind = dtypes.kind(view.dtype)
        if view.slot not in self.lists or kind < dtypes.REAL:
            return view
        return view.retyped(dtypes.arithmetic(kind, dtypes.is_wide(accumulator)))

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


@dataclass(slots=True)
class Request:
    """What a public function was given. `describe(call, **options)` checks it and states its Problem."""

    describe: Callable[..., Description]
    operands: dict[str, Any]
    options: dict[str, Any]
    out: Any = None
    ds: Sequence[Any] = ()
    trace: Trace = NO_EPILOGUE
    gather: Callable[[Any, Any], dict[str, Any]] | None = None  # gives `operands`, where the second is a list of them
    own_dtypes: bool = False  # an operand that is a list does not take the dtype of another
    host_taps: bool = False  # the operands after the first may be NumPy arrays beside GPU ones
    kept: Kept | None = None  # from an owner of the filter, who never changes it
    # If the last operand is `ends`, which may be on the host: checks it at every call, given the first and it.
    check_ends: Callable[[Any, Any], None] | None = None

    def described(self, call: Call) -> Description:
        problem, results = self.describe(call, **self.options)
        if call.lists:
            accumulator = problem.accumulator
            problem = problem.with_inputs(lambda view: call.as_stored(view, accumulator))
        return Description(replace(problem, constant_slot=self.kept.slot) if self.kept else problem, results)


class Binding:
    """A call's arrays, in the order of their slots, its numbers, and the signature that they give it.

    An `Upload` holds an array's place until the job runs. Every call makes a Binding, so this is written for speed.
    """

    __slots__ = ("addresses", "arrays", "device", "kinds", "numbers", "out", "request", "signature", "tape")
    device: AnyDevice
    tape: Any

    def __init__(
        self, request: Request, operands: Iterable[Any] | None = None, ds: Sequence[Any] = (), out: Any = None
    ) -> None:
        """Given `operands`, they, `ds` and `out` stand in for the request's own."""
        if operands is None:
            operands, ds, out = request.operands.values(), request.ds, request.out
        self.request, self.out = request, out
        arrays, numbers = [*operands], request.trace.numbers
        kinds: tuple[int | None, ...] = ()
        scalars: tuple[Any, ...] = ()
        for d in ds:
            if type(d) in DEVICE_OF or (number := as_number(d)) is None:
                arrays.append(d)
                kinds += (None,)
            else:
                scalars += (number,)
                kinds += (NUMBER_KINDS[type(number)],)
        self.kinds, self.numbers = kinds, scalars + numbers
        if out is not None:
            arrays.append(out)
        self.tape = _traces and next((each.tape for each in arrays if isinstance(each, intake.TracedOperand)), None)
        if self.tape:  # a fused function's, which records the call
            self.arrays = arrays
            return
        if not (self._locate(arrays) or self._locate(tensors.borrowed(arrays))):
            self._gather(arrays)
        if request.check_ends:
            request.check_ends(self.arrays[0], self.arrays[len(request.operands) - 1])
        if out is not None and isinstance(self.arrays[-1], np.ndarray) and not self.arrays[-1].flags.writeable:
            raise ValueError("out must be writable, but it is read-only")

    def _locate(self, arrays: list[Any]) -> bool:
        """Fails unless the arrays are, as they stand, all on one device."""
        device, addresses = None, []
        signature: tuple[Any, ...] = ()
        for array in arrays:
            if (kind := type(array)) not in DEVICE_OF:
                return False
            if device is None:
                self.device = device = DEVICE_OF[kind](array)
            elif DEVICE_OF[kind](array) is not device:
                return False
            addresses.append(address := device.address(array))
            signature += array.dtype, array.shape, array.strides, address % VECTOR_BYTES
        self.arrays, self.addresses = arrays, addresses
        shares_start = len(arrays) > 1 and addresses[0] == addresses[1] and arrays[0].dtype == arrays[1].dtype
        self.signature = (signature, device, self.kinds, self.out is None, shares_start)
        return True

    def _gather(self, values: list[Any]) -> None:
        """As `_locate`, but for lists and for other libraries' arrays."""
        self.device, self.arrays = self.gathered(values)
        self.addresses = [0 if type(array) is Upload else self.device.address(array) for array in self.arrays]
        signature: tuple[Any, ...] = ()
        for array, address in zip(self.arrays, self.addresses, strict=True):
            origin = array.values.dtype.char if type(array) is Upload else address % VECTOR_BYTES
            signature += array.dtype, array.shape, array.strides, origin
        starts = [(array.dtype, address) for array, address in zip(self.arrays, self.addresses, strict=True)]
        shares_start = len(starts) > 1 and starts[0] == starts[1] and self.addresses[0] != 0
        self.signature = (signature, self.device, self.kinds, self.out is None, shares_start)

    def gathered(self, values: list[Any]) -> tuple[AnyDevice, list[Any]]:
        request, names = self.request, self.names()
        count = len(request.operands) - bool(request.check_ends)
        on_host = ["ends"] if request.check_ends else names[1:count] * request.host_taps
        return intake.gather(names, values, 0 if request.own_dtypes else count, on_host)

    def uploaded(self, slot: int, upload: Upload, device: AnyDevice, dtype: np.dtype) -> Any:
        if device.is_capturing():
            raise TypeError(
                f"{self.names()[slot]} is a list, a number or a NumPy array, whose upload a CUDA graph cannot "
                "record; make it an array with cupy.asarray before the capture, and keep that alive"
            )
        return upload.to(device, dtype)

    def uploads(self) -> dict[int, Upload]:
        return {slot: array for slot, array in enumerate(self.arrays) if type(array) is Upload}

    def names(self) -> list[str]:
        ds = [f"ds[{index}]" for index, kind in enumerate(self.kinds) if kind is None]
        return [*self.request.operands, *ds, *["out"] * (self.out is not None)]

    def layouts(self) -> dict[str, tuple[np.dtype, Shape, Shape]]:
        return {name: (a.dtype, a.shape, a.strides) for name, a in zip(self.names(), self.arrays, strict=True)}

    def call(self) -> Call:
        views, lists = [], []
        for slot, (name, array, address) in enumerate(zip(self.names(), self.arrays, self.addresses, strict=True)):
            if self.device is not HOST:
                intake.refuse_foreign_order(name, array.dtype)
            dtype, alignment = dtypes.supported(name, array.dtype), math.gcd(address, VECTOR_BYTES)
            views.append(View(slot, dtype, array.shape, array.strides, 0, alignment))
            if type(array) is Upload and array.dtype != array.values.dtype:
                lists.append(slot)
        request, count = self.request, len(self.request.operands)
        arrays = iter(views[count:])
        ds = tuple([next(arrays) if kind is None else kind for kind in self.kinds])
        out, shares_start = next(arrays, None), self.signature[-1]
        return Call(tuple(views[:count]), ds, out, *request.trace[:2], len(views), tuple(lists), shares_start)


class Job:
    """A checked, planned and compiled call, good for any arrays with its signature. It keeps none of them."""

    def __init__(self, binding: Binding, config: "Config | None" = None) -> None:
        call = binding.call()
        self.problem, self.results = binding.request.described(call)
        inputs = {view.slot: view for view in (*call.operands, *call.ds) if isinstance(view, View)}
        self._uploads = {slot: call.as_stored(inputs[slot], self.problem.accumulator) for slot in binding.uploads()}
        self.device, self.config = binding.device, config
        new = [view for view in self.results if view.slot >= call.free_slot]
        self._allocators = [self.device.allocator(view.shape, view.dtype) for view in new]
        epilogue = self.problem.epilogue if isinstance(self.problem, Fused | Pooling) else None
        self._numbers = epilogue.numbers if epilogue else []
        self._overlaps = _overlaps(call)
        check_numbers(self._numbers, binding.numbers)
        methods.refuse_integer_fft(self.problem)
        with self.device.current():
            self.runner = devices.prepare(self.device, self.problem, config)

    @functools.cached_property
    def _aliased_runner(self) -> Runner:
        with self.device.current():
            return devices.prepare(self.device, replace(self.problem, aliased=True), self.config)

    def runner_for(self, addresses: Sequence[int]) -> Runner:
        for slot, low, high, in_place in self._overlaps:
            distance = addresses[slot] - addresses[-1]
            if low < distance < high and distance != in_place:
                return self._aliased_runner
        return self.runner

    def upload(self, binding: Binding) -> None:
        for slot, view in self._uploads.items():
            binding.arrays[slot] = binding.uploaded(slot, binding.arrays[slot], self.device, view.dtype)
            binding.addresses[slot] = self.device.address(binding.arrays[slot])

    def run(self, binding: Binding, captured: list[Any] | None = None) -> Any:
        """If a graph records the call, a plan's `captured` is given what the graph will go on using."""
        device = self.device
        if (capturing := device.is_capturing_here()) is None:
            with device.current():
                return self.run(binding, captured)
        if self._uploads:
            self.upload(binding)
        arrays, addresses, out = binding.arrays, binding.addresses, binding.out
        if self._numbers:
            check_numbers(self._numbers, binding.numbers)
        runner = self.runner_for(addresses) if self._overlaps else self.runner
        if capturing and captured is None:
            keep_for_graphs(self, runner.workspace_bytes)
        results = [] if out is None else [out]
        for allocate in self._allocators:
            result = allocate()
            results.append(result)
            arrays.append(result)
            addresses.append(device.address(result))
        workspace = runner.run(arrays, addresses, binding.numbers, binding.request.kept)
        if capturing and captured is not None and not isinstance(device, Host):
            captured.append((self, device.kept_for_graph(workspace)))
        if out is not None and type(out) not in DEVICE_OF:
            intake.written(out, device)
        return results[0] if len(results) == 1 else tuple(results)


def check_numbers(nodes: Sequence[Node], numbers: Sequence[Any]) -> None:
    for node in nodes:
        try:
            node.dtype.type(numbers[node.source])
        except OverflowError:
            raise ValueError(
                f"the number {numbers[node.source]}, in ds or the epilogue, does not fit the epilogue's {node.dtype}; "
                "give it as a float"
            ) from None


def keep_for_graphs(job: Any, workspace_bytes: int) -> None:
    """For a call that a graph records, with no plan to keep its workspace."""
    if workspace_bytes:
        raise TypeError(
            f"this call needs {workspace_bytes} bytes of workspace, which must live as long as the CUDA "
            "graph that is being captured; make a ckarray.plan of it, capture that, and keep the plan"
        )
    _captured_jobs.add(job)


def _overlaps(call: Call) -> list[tuple[int, int, int, int | None]]:
    """For each input: its slot, the open range of distances at which it overlaps `out`, and 0 if it may be `out`."""
    overlaps, out = [], call.out
    for view in (*call.operands, *call.ds):
        if out and out.size and isinstance(view, View) and view.size:
            # A d that is `out` itself is safe: each element is read once, by the thread that then writes it.
            is_out = view in call.ds and _addressing(view) == _addressing(out)
            overlaps.append((view.slot, out.span[0] - view.span[1], out.span[1] - view.span[0], 0 if is_out else None))
    return overlaps


def _addressing(view: View) -> tuple[int, View]:
    """Equal for views that put each element at the same distance."""
    return view.dtype.itemsize, View(0, dtypes.UINT8, view.shape, view.strides).broadcast_to(view.shape)


def check_ds(ds: Any) -> None:
    if not isinstance(ds, (list, tuple)):
        raise TypeError(f"ds must be a list or tuple, such as ds=[bias], not {type(ds).__name__}")
    if len(ds) > MAX_DS:
        raise ValueError(f"ds has {len(ds)} entries, and the limit is {MAX_DS}")


# Options of these types are equal only if they mean the same, and the last ones are slow to pickle.
_EXACT_TYPES = {int, str, type(None), ConvParam, GemmParam, PoolParam, Footprint}
_EXACT_TYPES |= {*map(type, map(np.dtype, "?bBhHiIlLefdFD"))}
_jobs: dict[tuple[Any, ...], Any] = {}
_jobs_lock = threading.Lock()
_traces: list[None] = []  # an item for each fused function that any thread is tracing
_captured_jobs: set[Any] = set()  # nothing tells when a graph dies, and its kernels must stay loaded


def options_key(request: Request) -> tuple[Any, ...] | None:
    """All but the arrays that a request's job depends on, or None if that cannot be told."""
    entries, result, _ = request.trace
    parts: list[Any] = [request.describe, entries, result, request.kept is None]
    others = []
    for value in request.options.values():
        if type(value) in _EXACT_TYPES:
            parts.append(value)
        elif type(value) is bool:
            parts.append((value,))  # apart from 0 and 1
        else:
            parts.append(...)
            others.append(value)
    if others:
        # A pickle takes lists and arrays whole, and tells 1 from 1.0 and True, which a hash would not.
        try:
            parts.append(pickle.dumps(others))
        except (AttributeError, TypeError, pickle.PicklingError):  # most often a bad argument, which Job names
            return None
    return tuple(parts)


def run_request(request: Request, binding: Binding | None = None, options: tuple[Any, ...] | None = None) -> Any:
    """A caller that keeps the request may give its `options_key`, and a binding of other arrays."""
    binding = binding or Binding(request)
    if binding.tape:
        return binding.tape.call(binding, options)
    if (options := options or options_key(request)) is None:
        return Job(binding).run(binding)
    key = options, binding.signature
    return (_jobs.get(key) or cached(key, Job, binding)).run(binding)


def cached(key: tuple[Any, ...], make: Callable[..., T], *args: Any) -> T:
    """The job under `key`, made if there is none. The oldest leaves first."""
    job = _jobs.get(key)
    if job is None:
        job = make(*args)
        with _jobs_lock:
            if len(_jobs) >= _MAX_JOBS:
                del _jobs[next(iter(_jobs))]
            _jobs[key] = job
    return job


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """Only meanwhile do calls look for traced arrays among their own."""
    _traces.append(None)
    try:
        yield
    finally:
        _traces.pop()


P = ParamSpec("P")
REQUESTS: dict[Callable[..., Any], Callable[..., Request]] = {}


def operation(request: Callable[P, Request]) -> Callable[P, Any]:
    """Makes a public function of one that only gathers its arguments; `plan` finds the latter in REQUESTS."""

    @functools.wraps(request)
    def function(*args: P.args, **options: P.kwargs) -> Any:
        return run_request(request(*args, **options))

    function.__signature__ = inspect.signature(request).replace(return_annotation=Any)  # type: ignore[attr-defined]
    REQUESTS[function] = request
    return function
