"""The Hopper kernel's config, its tile, and how it cuts one product into tiles."""

import functools
import math
from dataclasses import dataclass

from ..._problem.problems import Ragged
from ..._problem.program import Program
from .. import ragged, triangle
from ..family import Config, ceil_div, round_up
from ..schemes import Scheme
from ..target import LINE_BYTES, SECTOR_BYTES, Target
from .operands import Loads, Operands
from .store import Destination, Store, StoreBy, Storing
from .tensor_maps import Images
from .wgmma import STEP_BYTES

BOX_BYTES = 128  # the most along a TMA box's contiguous axis
_PROMOTED_BYTES = 128  # of x's terms, which the tensor cores sum by themselves
_MOST_LIVE_REGISTERS = 180  # of a consumer's 232; the rest are for addresses and the epilogue's own values
_COPYING_REGISTERS = 24  # that a consumer leaves to a producer that copies x, or needs for what it copied
_FULL_BUFFER_BYTES, _SPAN_BUFFER_BYTES = 32 << 10, 70 << 10
_LEAST_STAGES_BESIDE_SPANS = 3
_FEW_STAGES, _MANY_K_TILES = 4, 16  # with fewer stages, so long a main loop waits for its loads
_MOST_STAGES = 12  # beyond this, more loads in flight gain nothing
_BARRIER_BYTES = 16  # of a stage
_OTHER_BARRIER_BYTES = 32  # of the ping-pong consumers, and of a cluster's join
_SUM_BYTES = 4
_GPC_SMS = 18  # at most, and an even number
_MOST_JOINED = 8  # blocks of a cluster
_MOST_BOXES = 8  # of a gradient's tile; a producer holds the tap of each in its registers
MOST_REGISTERS = 192  # of a consumer's thread, for accumulators and operands


@dataclass(frozen=True)
class Hopper(Config):
    """Columns and K count reals, of which a complex element has two."""

    route = "tensor cores (TMA + wgmma)"

    tile_rows: int
    tile_columns: int
    tile_k: int
    ping_pong: bool
    cluster: int  # blocks of neighbouring rows that share w's tile
    box_channels: int  # of a weight gradient's x, in one load; 0 for any other product
    stage_taps: int  # that share a stage's tile of x: 1, or all of the last window's
    transposed: bool  # a GEMM's operands change places
    is_scaled: bool = False  # it takes the scheme that needs the operands' peaks
    triangle: bool = False  # it computes half of a symmetric product
    copies_x: bool = False  # the producer's threads copy an x that TMA cannot read, in place of a packing pass
    abreast: int = 1  # blocks of neighbouring columns that share x's tile


def main_registers(rows: int, columns: int, ping_pong: bool, scheme: Scheme) -> int:
    """A consumer's, for accumulators and for slices of x. setmaxnreg fixes the total, so occupancy is always 1."""
    m_tiles = rows // (64 if ping_pong else 128) + scheme.promotes
    return m_tiles * columns // 2 + (8 + (8 * scheme.slices << scheme.has_long_runs) if scheme.slicing else 0)


@dataclass(frozen=True, eq=False)
class Traits:
    """All that a tile and its costs know of the card and of a launch's first product. None of it is a size.

    Equal ones are one object, which is quick to hash.
    """

    target: Target
    scheme: Scheme
    itemsize: int
    w_itemsize: int
    reals: int
    is_stepwise: bool
    is_lone: bool  # the launch has no other product
    interleaved: bool
    dilation: int  # of the last window, or 0 for a GEMM
    x_transposed: bool
    w_transposed: bool
    x_alignment: int  # of the rows of a box, up to a cache line
    w_alignment: int
    storing: Storing
    epilogue: Program

    @staticmethod
    def of(operands: Operands, target: Target) -> "Traits":
        loads, *others = operands.products
        x, w, given = loads.x, loads.w, loads.given
        return (_traits if target.has_fixed_rates else Traits)(
            target,
            operands.scheme,
            operands.itemsize,
            w.view.dtype.itemsize,
            operands.reals,
            operands.is_stepwise,
            not others,
            loads.interleaved,
            given.windows[-1].dilation if given.windows else 0,
            not isinstance(x, Images) and x.transposed,
            w.transposed,
            math.gcd(x.view.strides[-2] if isinstance(x, Images) else x.pitch, LINE_BYTES),
            math.gcd(w.pitch, LINE_BYTES),
            loads.destination.storing,
            given.epilogue,
        )


_traits = functools.lru_cache(maxsize=256)(Traits)


def _box(rows: int, depth: int, box_rows: int, sharers: int) -> tuple[int, int]:
    """A block's share of an operand's tile goes in such boxes, as cuda_src/operand/dense.cuh cuts it."""
    if not box_rows:
        return depth, rows // sharers
    return box_rows, depth // (sharers if ceil_div(rows, box_rows) % sharers else 1)


def usable_sms(sms: int, cluster: int) -> int:
    """A cluster lies within one GPC, and cards differ in how they spread their SMs. This many serve on any."""
    return max(round_up(sms - ceil_div(sms, _GPC_SMS) * (cluster - 2 + cluster % 2), cluster), cluster)


class Tile:
    """What a config comes to on operands of any size: a stage, its boxes, and its store."""

    def __init__(self, config: Hopper, traits: Traits) -> None:
        self.config, self.traits, self.target = config, traits, traits.target
        scheme, itemsize, columns = traits.scheme, traits.itemsize, config.tile_columns
        self.cluster_rows = config.tile_rows * config.cluster
        self.sharers = config.cluster * config.abreast
        self.sms = usable_sms(self.target.sms, self.sharers) if self.sharers > 2 else self.target.sms
        self.cluster_tile = self.cluster_rows, columns // traits.reals  # in the same unit
        self.registers = main_registers(config.tile_rows, columns, config.ping_pong, scheme)
        self.tap_rows = traits.dilation * (config.stage_taps > 1)  # how far down x's tile each further tap starts
        self.row_bytes = row_bytes = config.tile_k * itemsize
        self.x_rows = config.tile_rows + (config.stage_taps - 1) * self.tap_rows
        # The boxes of a transposed operand.
        widest = BOX_BYTES // itemsize
        self.x_box_rows, self.w_box_rows = config.box_channels or widest * traits.x_transposed, 0
        if traits.w_transposed:  # a narrow box is slow, so a GEMM's last one reaches past the tile instead
            share = columns // config.cluster if traits.dilation else 1 << (columns - 1).bit_length()
            self.w_box_rows = min(widest, share & -share)
            columns = round_up(columns, self.w_box_rows)
        w_bytes = row_bytes // scheme.word_terms * scheme.slices  # of a column's slices, for a tap
        self.w_row_bytes = w_row_bytes = w_bytes & -w_bytes
        self.w_rows = config.stage_taps * columns * w_bytes // w_row_bytes
        self.w_run_k = w_row_bytes // traits.w_itemsize
        x_bytes = self.x_rows * row_bytes
        if config.copies_x:  # each line has a spare sector
            x_bytes += SECTOR_BYTES * (config.tile_k if traits.x_transposed else config.tile_rows)
        self._stage_bytes = round_up(x_bytes, 1024) + round_up(self.w_rows * w_row_bytes, 1024)
        self.promotions, self.is_legal = self._promotions(), self._is_legal()

    def _promotions(self) -> float:
        """Of each K tile. It is a half where the tensor cores sum two by themselves."""
        scheme, k_tile_bytes = self.traits.scheme, self.config.stage_taps * self.row_bytes
        if scheme.has_long_runs and self.config.stage_taps == 1:
            return 0.5
        if self.traits.is_stepwise:
            return k_tile_bytes // (STEP_BYTES * scheme.word_terms)
        return ceil_div(k_tile_bytes, _PROMOTED_BYTES << scheme.has_long_runs) * scheme.promotes

    def _is_legal(self) -> bool:
        config = self.config
        if self.registers > MOST_REGISTERS or (config.triangle and not triangle.has_squares(*self.cluster_tile)):
            return False
        if config.box_channels and config.tile_rows > _MOST_BOXES * config.box_channels:
            return False
        if self.traits.w_transposed:
            return self.w_box_rows * self.traits.itemsize >= STEP_BYTES
        return not config.tile_columns % (8 * config.cluster)

    def x_box(self) -> tuple[int, int]:
        return _box(self.x_rows, self.config.tile_k, self.x_box_rows, self.config.abreast)

    def w_box(self) -> tuple[int, int]:
        return _box(self.config.tile_columns, self.w_run_k, self.w_box_rows, self.config.cluster)

    def store(self, storing: Storing, has_gaps: bool, is_long: bool, joins: bool) -> Store:
        columns = self.config.tile_columns
        if self.config.triangle:
            return Store(StoreBy.LANES, 16, False, 1, 0, 16)
        # A long sum is better served by a fourth stage than by buffers, if its lanes can store whole sectors.
        is_unbuffered = (
            storing.itemsize >= 4
            and self.traits.is_lone
            and is_long
            and self.stages(_FULL_BUFFER_BYTES) < _FEW_STAGES <= self.stages(0)
        )
        is_unbuffered |= joins and storing.is_by_columns  # that store needs all four warps' rows
        chunk, spare = min(columns & -columns, 64) // self.traits.reals, _MOST_LIVE_REGISTERS - self.registers
        spare -= _COPYING_REGISTERS * self.config.copies_x
        spare -= storing.row_registers * self.config.tile_rows // (64 if self.config.ping_pong else 128)
        spare -= storing.column_registers * ceil_div(columns, 64)
        # Spans take a stage's room, and so serve only sums that are short enough for the stores to matter.
        has_room = (
            not (is_long or joins or self.config.copies_x)
            and self.stages(_SPAN_BUFFER_BYTES) >= _LEAST_STAGES_BESIDE_SPANS
        )
        return storing.store(chunk, columns // self.traits.reals * has_room, spare, has_gaps, is_unbuffered)

    def can_join(self, splits: int) -> bool:
        """Whether a cluster for each tile can add its splits."""
        if not 1 < splits <= _MOST_JOINED or self.sharers > 1 or self.config.triangle:
            return False
        return self.received_bytes(splits) <= self.stages(_FULL_BUFFER_BYTES) * self._stage_bytes

    def received_bytes(self, splits: int) -> int:
        """Of the partial sums that a block of a joining cluster adds, at most."""
        config, warps = self.config, 4 if self.config.ping_pong else 8
        return round_up(warps, splits) * config.tile_rows // warps * config.tile_columns * _SUM_BYTES

    def stages(self, buffer_bytes: int) -> int:
        """As many as fit beside the store's buffers."""
        room = self.target.shared_bytes - buffer_bytes - _OTHER_BARRIER_BYTES
        return min(_MOST_STAGES, room // (self._stage_bytes + _BARRIER_BYTES))

    def shared_bytes(self, buffer_bytes: int) -> int:
        return self.stages(buffer_bytes) * (self._stage_bytes + _BARRIER_BYTES) + buffer_bytes + _OTHER_BARRIER_BYTES


tile_of = functools.lru_cache(maxsize=2048)(Tile)


class Grid:
    """The tiles of one product, before any split of K. Of each `period` rows of tiles, the last `gap` are spare."""

    def __init__(self, tile: Tile, loads: Loads, operands: Operands) -> None:
        config, used = tile.config, loads.problem.out.shape[-2]
        self.tile, self.config, self.loads, self.operands = tile, config, loads, operands
        self.x, self.period = loads.x, round_up(used, config.box_channels) if config.box_channels else used
        if config.stage_taps > 1:
            assert loads.shared_x is not None
            self.x, self.period = loads.shared_x, loads.shared_x.windows[-1].outputs
        self.gap, self.rows = self.period - used, loads.rows // used * self.period
        self.down = -(-self.rows // tile.cluster_rows)  # like `across` and `tiles`, in clusters
        self.across = -(-loads.columns // (config.tile_columns * config.abreast))
        # In each batch.
        self.walked = triangle.rectangle(self.rows, *tile.cluster_tile) if config.triangle else (self.down, self.across)
        self.tiles = loads.batches * self.walked[0] * self.walked[1]
        if isinstance(loads.given, Ragged):
            height = ragged.expected_height(loads.given, tile.cluster_rows)
            self.down, self.tiles = ceil_div(height, loads.batches), height * self.across
        self.tap_k_tiles = -(-loads.channels * operands.reals // config.tile_k)
        self.k_tiles = loads.taps // config.stage_taps * self.tap_k_tiles

    def is_long(self, splits: int) -> bool:
        return self.k_tiles > splits * (_MANY_K_TILES - 1)

    def store(self, destination: Destination, splits: int, joins: bool = False) -> Store:
        return self.tile.store(destination.storing, self.gap > 0, self.is_long(splits), joins)
