"""Cuts a graph into stages, each of which could be one kernel, in time that is about linear in its size.

A value's level counts the trips through memory that must come before it. Going backward from the results, a value
joins the stage of its users. Where it cannot, it is stored, by a stage of its own shape and level.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from .._plan.family import spread
from .._problem import dtypes
from .._problem.chain import Body
from .._problem.pooling import Pooling
from .._problem.problems import Product, Separable
from .._problem.views import Shape, distinct_bytes
from .graph import Entry, Graph

_MOST_BODIES = 6
_MOST_OPERATIONS, _MOST_READS, _MOST_WRITES = 128, 16, 8  # of a stage, which bound its code and its arguments
_MOST_RECOMPUTED = 8  # operations
_SUMS, _MOST_SUMS = {"sum", "mean", "var", "std"}, 3  # that each make one product again
_THIN_DEPTH, _THIN_SIDE = 128, 2048  # a thin product's longest sum, and its shortest side
# These are cheap, and round the same way in any kernel.
_RECOMPUTED = {"astype", "add", "subtract", "multiply", "square", "negative", "abs", "maximum", "minimum", "relu"}
_RECOMPUTED |= {"where", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "isnan", "isfinite"}
_RECOMPUTED |= {"logical_and", "logical_or", "logical_not", "truth"}


@dataclass(eq=False)
class Stage:
    """Entries, by their index in the graph."""

    shape: Shape
    computed: set[int] = field(default_factory=set)  # pointwise values and calls
    reads: set[int] = field(default_factory=set)  # what the pointwise ones take that is not computed here
    writes: list[int] = field(default_factory=list)
    bodies: list[int] = field(default_factory=list)  # the calls
    reduction: int | None = None
    prologue: "Stage | None" = None  # whose writes are its bodies' x, and need not be stored
    is_prologue: bool = False


class Cut:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.entries = graph, graph.entries
        self.indices: dict[int, int] = {}  # of a call or a reduction, its second result
        self._writers: dict[int, Stage] = {}  # of each value that is computed and stored
        self._users: list[dict[Stage, None]] = [{} for _ in self.entries]
        self._stored = {*graph.results}
        self._newest: dict[tuple[Shape, int], Stage] = {}
        self._levels: list[int] = []
        self._follows_call: list[bool] = []  # by pointwise work alone
        self._follows_thin_products: list[bool] = []  # and no other call
        # The operations and the reads that would recompute it.
        self._cheap: list[tuple[int, frozenset[int]] | None] = []
        for index, entry in enumerate(self.entries):
            self._survey(index, entry)
        self._widening = self._widening_levels()
        for index in reversed(range(len(self.entries))):
            if index in self._stored or self._users[index]:
                self._place(index)

    def _survey(self, index: int, entry: Entry) -> None:
        inline = [each for each in entry.inputs if entry.is_pointwise and self.entries[each].shape == entry.shape]
        levels = [self._levels[each] + (each not in inline and self._waits(entry, each)) for each in entry.inputs]
        self._levels.append(level := max(levels, default=0))
        after_calls = [each for each in inline if self._follows_call[each] and self._levels[each] == level]
        self._follows_call.append(bool(after_calls) or entry.op == "call")
        are_thin = [self._follows_thin_products[each] for each in after_calls]
        self._follows_thin_products.append(all(are_thin) if are_thin else _is_thin_product(entry))
        self._cheap.append(self._cheapness(index, entry))

    def _widening_levels(self) -> set[tuple[Shape, int]]:
        """The shapes and levels at which the filters' inputs take more bytes than what they are made from."""
        leaves: list[frozenset[int]] = []
        filtered: dict[tuple[Shape, int], set[int]] = {}
        for index, entry in enumerate(self.entries):
            found = frozenset[int]().union(*(leaves[each] for each in entry.inputs if entry.is_pointwise))
            is_leaf = entry.op != "number" and not (entry.is_pointwise and len(found) <= _MOST_READS)
            leaves.append(frozenset([index]) if is_leaf else found)
            if entry.op == "call" and _takes_prologue(entry):
                x = entry.inputs[0]
                filtered.setdefault((self.entries[x].shape, self._levels[x]), set()).add(x)

        def nbytes(values: Iterable[int]) -> int:
            return distinct_bytes(*(self.graph.places[each] for each in values))

        return {key for key, xs in filtered.items() if nbytes({leaf for x in xs for leaf in leaves[x]}) < nbytes(xs)}

    def _waits(self, entry: Entry, operand: int) -> bool:
        source = self.entries[operand]
        return entry.op in ("call", "reduce") or source.is_pointwise or source.op == "call"

    def _cheapness(self, index: int, entry: Entry) -> tuple[int, frozenset[int]] | None:
        if entry.op in ("input", "view", "number"):
            return 0, frozenset([] if entry.op == "number" else [index])
        found = [cheap for each in entry.inputs if (cheap := self._cheap[each])]
        is_real = all(dtypes.kind(self.entries[each].dtype) < dtypes.COMPLEX for each in (index, *entry.inputs))
        if entry.op not in _RECOMPUTED or not is_real or len(found) < len(entry.inputs):
            return None
        count, reads = 1 + sum(count for count, _ in found), frozenset[int]().union(*(reads for _, reads in found))
        return (count, reads) if count <= _MOST_RECOMPUTED else None

    def _is_worth_recomputing(self, index: int, times: int) -> bool:
        """Against storing it, which reads its operands once, and then moves it once for each use and once more."""
        cheap, places = self._cheap[index], self.graph.places
        read = sum(distinct_bytes(places[each]) * spread(places[each]) for each in cheap[1]) if cheap else None
        return read is not None and (times - 1) * read <= (times + 1) * distinct_bytes(places[index])

    def _is_only_summed(self, index: int, users: list[Stage]) -> bool:
        """A thin product is quicker to make again than to store. Its last bits may then differ, which no sum shows."""
        ops = [stage.reduction and self.entries[stage.reduction].details.op for stage in users]
        return self._follows_thin_products[index] and len(ops) <= _MOST_SUMS and _SUMS.issuperset(ops)

    def _place(self, index: int) -> None:
        entry, users = self.entries[index], [*self._users[index]]
        if entry.op == "indices":
            self.indices[entry.inputs[0]] = index
        if entry.op == "reduce":
            stage = self._writers[index] = Stage(self.entries[entry.inputs[0]].shape, reduction=index)
            self._read(stage, entry.inputs[0])
        elif stands_alone(entry):
            self._writers[index] = Stage(entry.shape, {index}, writes=[index], bodies=[index])
            self._stored.update(entry.inputs)
        elif entry.op != "call" and not entry.is_pointwise:
            self._stored.update(entry.inputs)
        else:
            is_inline = len(users) == 1 or self._is_worth_recomputing(index, len(users))
            is_inline = is_inline or self._is_only_summed(index, users)
            if index in self._stored or not is_inline or not all(self._takes(stage, index) for stage in users):
                users = [self._writer(index)]
            for stage in users:
                self._compute(stage, index)

    def _takes(self, stage: Stage, index: int) -> bool:
        entry = self.entries[index]
        # Work between two calls goes after the first, since every kernel has an epilogue; unless that would store more.
        is_widening = entry.op != "call" and (entry.shape, self._levels[index]) in self._widening
        is_full = (stage.is_prologue and not is_widening) or len(stage.bodies) >= _MOST_BODIES
        if entry.shape != stage.shape or (self._follows_call[index] and is_full):
            return False
        reads = stage.reads.union(each for each in entry.inputs if self.entries[each].op != "number")
        return len(stage.computed) < _MOST_OPERATIONS and (entry.op == "call" or len(reads - {index}) <= _MOST_READS)

    def _writer(self, index: int) -> Stage:
        """The newest stage of its shape and level, so that none of those needs an older one's results."""
        key = self.entries[index].shape, self._levels[index]
        stage = self._newest.get(key)
        if not stage or len(stage.writes) >= _MOST_WRITES or not self._takes(stage, index):
            stage = self._newest[key] = Stage(key[0])
        stage.writes.insert(0, index)
        self._writers[index] = stage
        return stage

    def _compute(self, stage: Stage, index: int) -> None:
        entry = self.entries[index]
        stage.computed.add(index)
        stage.reads.discard(index)
        if entry.op != "call":
            for operand in entry.inputs:
                self._read(stage, operand)
            return
        stage.bodies.insert(0, index)
        x, *others = entry.inputs
        self._stored.update(others)
        prologue = stage.prologue or Stage(self.entries[x].shape, is_prologue=True)
        if _takes_prologue(entry) and self.entries[x].is_pointwise and prologue.shape == self.entries[x].shape:
            stage.prologue = prologue
            prologue.writes[:0] = [x] * (x not in prologue.writes)
            self._read(prologue, x)
        else:
            self._stored.add(x)

    def _read(self, stage: Stage, index: int) -> None:
        if self.entries[index].op != "number":
            stage.reads.add(index)
            self._users[index][stage] = None

    def _needs(self, needer: Stage | int) -> list[Stage | int]:
        """What a stage reads. A value that no stage writes lies in its inputs' arrays, and needs those."""
        if isinstance(needer, int):
            return self._writers_of(self.entries[needer].inputs)
        prologue = needer.prologue or Stage(())
        operands = {each for body in needer.bodies for each in self.entries[body].inputs} - prologue.computed
        return self._writers_of(needer.reads | prologue.reads | operands)

    def _writers_of(self, values: Iterable[int]) -> list[Stage | int]:
        in_turn = sorted(values, key=lambda index: (index not in self._writers, index))
        return [self._writers.get(index, index) for index in in_turn]

    def stages(self) -> list[Stage]:
        """Each just before the first that needs it, which keeps few temporaries alive."""
        ordered: dict[Stage | int, None] = {}
        pending = [(each, False) for each in reversed(self._writers_of(self.graph.results))]
        while pending:
            needer, is_ready = pending.pop()
            if is_ready:
                ordered[needer] = None
            elif needer not in ordered:
                pending += [(needer, True), *((each, False) for each in reversed(self._needs(needer)))]
        return [each for each in ordered if isinstance(each, Stage)]


def stands_alone(entry: Entry) -> bool:
    """A call that has a second result, or that takes no epilogue, is a stage by itself."""
    call = entry.details[0] if entry.op == "call" else None
    return call is not None and (len(call.results) > 1 or not isinstance(call.problem, Body))


def _is_thin_product(entry: Entry) -> bool:
    problem = entry.details[0].problem if entry.op == "call" else None
    if not isinstance(problem, Product) or problem.windows:
        return False
    return problem.depth <= _THIN_DEPTH and min(problem.rows, problem.columns) >= _THIN_SIDE


def _takes_prologue(call: Entry) -> bool:
    """A pooling, or a filter of one channel."""
    problem = call.details[0].problem
    is_filter = isinstance(problem, Product) and problem.windows and problem.channels == problem.columns == 1
    return bool(is_filter) or isinstance(problem, Separable | Pooling)
