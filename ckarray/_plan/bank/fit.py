"""The bank's kernel for a set of filters, its fit to a size, and its cost."""

from typing import Self

from ..._problem.views import VECTOR_BYTES
from ...epilogue._emit import cost
from ...epilogue._size import size
from ..elementwise.reduced import reduction_of
from ..family import MAX_BLOCKS, ceil_div, estimate_registers, overlapped, round_up, spread
from ..launches import best_march
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .launch import SHARERS, Launcher, Tiling
from .members import FilterSet
from .network import Network, Pass, space_of

_LONGEST_MARCH = 512  # rows, whose positions a block keeps in shared memory
_INDEX_REGISTERS, _MOST_REGISTERS = 18, 248
_MOST_CODE = 6000  # instructions of a step, which bound the time to compile it
_MOST_LOADS = 16
_MOST_VISITS = 128
_SECTOR = 8  # a tile has a multiple of so many columns, so that aligned rows are written in whole sectors
# The registers at which an SM holds 16 warps and 12. A kernel that needs an eighth more is held to them, since a few
# spills cost less than a block.
_REGISTER_STEPS = 128, 168


class BankFit:
    """The kernel is chosen by the network's buckets alone, so that other sizes and lengths share it."""

    def __init__(self, network: Network, slices: int, target: Target) -> None:
        self.network, self.slices, self.target, self.is_legal = network, slices, target, False
        rest, (_, down, across) = network.rest, network.space
        registers, halo, width = self._registers(), network.columns.taps - 1, rest.x.shape[across]
        # A wide block wastes less on its halo, but needs room for a second one to fill its waits.
        is_wide = halo > (8 if registers <= _REGISTER_STEPS[0] else 40)
        threads = 64 if round_up(width, _SECTOR) + halo <= 64 else 256 if is_wide else 128
        room = (threads - halo) // _SECTOR * _SECTOR
        if registers > _MOST_REGISTERS or self._code() > _MOST_CODE:
            return
        pitch = threads * network.dtype.itemsize + VECTOR_BYTES
        partials_at = network.taps_at[-1] + (len(network.along) + len(network.across)) * slices * pitch
        axes = rest.reducing.axes if rest.reducing else ()
        joins_columns = across in axes and down is not None and down not in axes
        positions_at = partials_at + (joins_columns and slices * (threads + SHARERS) * reduction_of(rest).partial_bytes)
        positions_at = round_up(positions_at, VECTOR_BYTES)
        tiling = Tiling(threads, slices, 0, _LONGEST_MARCH, room, pitch, partials_at, positions_at)
        self.blocks_per_sm = target.blocks_per_sm(threads, registers, tiling.shared_bytes(network, 4))
        if not target.blocks_per_sm(threads, registers, tiling.shared_bytes(network, 8)):
            return
        columns = round_up(ceil_div(width, ceil_div(width, room)), _SECTOR)
        self.height = ceil_div(width, columns) if down is None else rest.x.shape[down]
        self.strips = rest.x.size // width if down is None else rest.x.size // (width * self.height)
        self.strips *= 1 if down is None else ceil_div(width, columns)
        slots, lead = target.sms * self.blocks_per_sm, network.rows.taps / 2 + slices
        rows = best_march(self.height, self.strips, slots, step=slices, longest=_LONGEST_MARCH, lead=lead, tries=6)
        self.tiling = tiling._replace(blocks_per_sm=self.blocks_per_sm, rows=rows, columns=columns)
        self.blocks = self.strips * ceil_div(self.height, self.tiling.rows)
        self.is_legal = self.blocks <= MAX_BLOCKS

    @classmethod
    def of(cls, bank: FilterSet, target: Target) -> Self | None:
        if not (space := space_of(bank)) or not (network := Network(bank, space)).is_legal:
            return None
        if not 0 < len(network.loads) <= _MOST_LOADS or network.visited.visits > _MOST_VISITS:
            return None
        return next((fit for slices in (8, 4) if (fit := cls(network, slices, target)).is_legal), None)

    def _registers(self) -> int:
        network, slices, itemsize = self.network, self.slices, self.network.dtype.itemsize
        lines = [network.filters[each.filter].line.most for each in network.along]
        rolling = sum(network.rows.right + line.left for line in lines)
        fetched = slices * sum(max(view.dtype.itemsize, 4) for view, _ in network.loads)
        along = 2 * slices + min(network.rows.taps, 12)
        if network.visited.visits > 1:
            dense = sum(each.is_dense for each in network.along)
            along = slices * (len(network.sources) + len(network.through) + dense + 1) + 4
        widest = max(network.filters[each.filter].line.most.taps for each in network.across)
        across = 2 * slices + widest + 4
        arrays = len(network.loads) + len(network.rest.ds) + len(network.rest.outs)
        addressing = _INDEX_REGISTERS + 2 * arrays
        needed = estimate_registers((rolling + max(along, across)) * itemsize + fetched, addressing)
        return next((step for step in _REGISTER_STEPS if step < needed <= 1.125 * step), needed)

    def _arithmetic(self, each: Pass, is_unrolled: bool = False) -> float:
        """A thread's instructions in a step, for one visit; or those in its code."""
        line, slices, dtype = self.network.filters[each.filter].line, self.slices, self.network.dtype
        taps, least = (line.most if is_unrolled else line).taps, line.least.taps
        slowness = 1 if is_unrolled else dtype.itemsize // 4 * self.target.slowness(dtype)
        if each.op in ("copy", "weigh"):
            return (each.op == "weigh") * taps * (slices * slowness + dtype.itemsize / VECTOR_BYTES)
        joins = slices * taps if least <= 3 else slices * (3 + taps - least) + least
        return joins * slowness * (1 if each.op in ("sum", "mean") else 1 + 2 * (dtype.kind == "f"))

    def _code(self) -> float:
        network, slices = self.network, self.slices
        passes = *network.through, *network.along, *network.across
        pointwise = sum(min(size(program), 180) for program in (network.prologue, network.rest.epilogue))
        accesses = 4 * (len(network.loads) + len(network.rest.ds) + len(network.rest.outs) + len(network.across))
        return sum(self._arithmetic(each, True) for each in passes) + slices * (pointwise + accesses)

    def cycles(self) -> float:
        network, target, tiling, rates = self.network, self.target, self.tiling, self.target.rates["bank"]
        rest, filters, slices, visits = network.rest, network.filters, tiling.slices, network.visited.visits
        words, loads = network.dtype.itemsize // 4, [view for view, _ in network.loads]
        lane_stride = network.strides[1 if network.space[1] is None else 2]
        line_cycles = lane_stride * rates.strided_line_cycles if lane_stride > 1 else 1
        results = *network.rest.ds, *(() if rest.reducing else rest.outs)

        # A thread's instructions in a step, and the words that it moves in shared memory and L1.
        loading = len(loads) * rates.load_instructions * (
            1 + 2 * (network.space[1] is None or network.is_direct)
        ) + cost(network.prologue)
        along = visits * slices * loading + (visits > 1) * visits * rates.visit_instructions
        # Each visit repeats the prologue, and a function such as arcsinh is longer than its cost says.
        along += (visits - 1) * slices * max(size(network.prologue) - cost(network.prologue), 0)
        along += sum(
            filters[each.filter].visits * self._arithmetic(each) for each in (*network.through, *network.along)
        )
        along += len(network.along) * (slices + network.rows.taps * rates.roll_instructions * words)
        lines = sum(filters[each.filter].line.most.taps + 2 * slices for each in network.across) * words
        across = sum(map(self._arithmetic, network.across)) + lines / 4 + len(network.across) * rates.pass_instructions
        finish = len(network.across) + cost(network.rest.epilogue) + rates.access_instructions * (len(results) + 1)
        along_words = slices * (visits * sum(map(spread, loads)) * line_cycles + len(network.along) * words)
        later_words = lines + slices * (len(network.across) * words + sum(map(spread, results)))

        steps = ceil_div(min(tiling.rows, self.height), slices)
        all_steps = steps + ceil_div(network.rows.taps - 1, slices)
        readers, writers = ceil_div(tiling.columns + network.columns.taps - 1, 32), ceil_div(tiling.columns, 32)
        later = across + slices * finish + rates.step_instructions
        issuing = (all_steps * readers * along + steps * writers * later) / 4 * rates.issue_cycles
        busy = overlapped(issuing, all_steps * readers * along_words + steps * writers * later_words)
        idle = all_steps * (rates.step_cycles + (visits - 1) * rates.visit_cycles) + rates.start_cycles
        blocks = ceil_div(self.blocks, target.sms)
        sm_cycles = overlapped(blocks * busy, ceil_div(blocks, self.blocks_per_sm) * (busy + idle))

        refetched = all_steps / steps
        memory = target.memory_cycles(*dict.fromkeys(loads)) * refetched
        memory += target.memory_cycles(*(view for view in results if view not in loads))
        cached = sum(target.memory_cycles(view) * spread(view) for view in loads) * max(
            network.visited.planes.taps / network.strides[0], 1
        )
        cached = cached * refetched + sum(target.memory_cycles(view) * spread(view) for view in results)
        joining = 0.0
        if rest.reducing:
            is_joined = any(axis in rest.reducing.axes for axis in network.space[1:])
            partial_bytes = rest.x.size * reduction_of(rest).partial_bytes / (min(tiling.rows, 32) if is_joined else 1)
            joining = target.launch_cycles + 2 * partial_bytes / target.memory_rate
        return target.launch_cycles + overlapped(sm_cycles, max(memory, cached * rates.cache_share)) + joining

    def steps(self, workspace: Workspace) -> list[Step]:
        return Launcher(self.network, self.tiling, workspace).steps(self.target, workspace)
