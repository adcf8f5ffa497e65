"""The Hopper kernel's family (cuda_src/kernels/product_hopper.cu)."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._problem.adjoint import Adjoint
from ..._problem.dtypes import UINT8
from ..._problem.problems import Problem, Product, Ragged
from .. import ragged, split, tiled, triangle
from ..arguments import INDEX_LIMIT
from ..family import Family, Fit, round_up
from ..schemes import Scheme, reals_in
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from .cost import Model
from .grid import BOX_BYTES, MOST_REGISTERS, Grid, Hopper, Traits, main_registers, tile_of
from .last_wave import LastWave
from .launch import launch_of, share_a_kernel
from .operands import Operands, of_adjoint, of_gradient, of_lines, of_product
from .store import Destination, Store
from .tensor_maps import Images
from .wgmma import STEP_BYTES

_RUN_BYTES = (128, 64, 32)  # of adjacent elements in a tile, which the swizzles allow
_LEAST_STAGES = 3
_FEW_ROWS = 1024
_LEAST_ABREAST_COLUMNS = 64
_SPLIT_GAIN = 0.95  # of the K tiles that fewer splits leave to an SM, for more to be worth scoring
# Rows and columns.
_SHARED_TILES = ((128, 256), (256, 128), (128, 192), (128, 160), (128, 128), (128, 96), (256, 64), (128, 64), (128, 32))
_PING_PONG_TILES = (
    (128, 128),
    (64, 256),
    (256, 64),
    (128, 96),
    (128, 64),
    (64, 128),
    (64, 64),
    (128, 32),
    (64, 32),
    (64, 16),
)
# Only for convolutions, where few filters are common.
_NARROW_TILES = ((256, 48, False), (256, 32, False), (256, 16, False), (256, 32, True))
# Only for GEMMs, whose columns come in any number. They fill the last column of tiles, or the last wave.
_GEMM_TILES = (
    (256, 160, False),
    (256, 96, False),
    (128, 224, False),
    (128, 144, False),
    (128, 112, False),
    (128, 80, False),
    (128, 48, False),
    (64, 192, True),
    (64, 160, True),
    (64, 96, True),
    (64, 48, True),
)
_GRADIENT_TILES = ((192, 128, True),)  # three taps of 64 channels


def tile_shapes(scheme: Scheme, convolves: bool = False, is_gradient: bool = False) -> list[tuple[int, int, bool]]:
    """The rows, columns and ping-pong of those that fit a consumer's registers."""
    found = [(*shape, False) for shape in _SHARED_TILES] + [(*shape, True) for shape in _PING_PONG_TILES]
    found += _NARROW_TILES if convolves else _GEMM_TILES
    found += _GRADIENT_TILES if is_gradient else ()
    return [tile for tile in found if main_registers(*tile, scheme) <= MOST_REGISTERS]


@functools.lru_cache(maxsize=256)
def _runs(length: int, itemsize: int, whole: bool = False, least_bytes: int = STEP_BYTES) -> tuple[int, ...]:
    """The longest run whose multiple wastes little past `length` elements, then the longer ones that may pay."""
    runs = [run_bytes // itemsize for run_bytes in _RUN_BYTES if run_bytes >= least_bytes]
    runs = [run for run in runs if not (whole and length % run)]
    thrifty = next(run for run in runs if round_up(length, run) <= 1.25 * round_up(length, runs[-1]))
    return thrifty, *[run for run in runs if thrifty < run < 2 * length]


def _may_transpose(problem: Product) -> bool:
    """A wgmma has at least 64 rows but as few as 8 columns, TMA stores only along the columns, and it is w whose slices
    take a pass of their own. Columns also come in finer steps, which matters while the rows fill few tiles.
    """
    is_wide = problem.rows < problem.columns and (problem.rows < _FEW_ROWS or problem.x.dtype.itemsize >= 4)
    return not (problem.windows or isinstance(problem, Ragged)) and (is_wide or not problem.out.is_dense(-1))


def _operands(
    problem: Product | Adjoint,
    transposed: bool,
    is_gradient: bool,
    is_scaled: bool,
    copies_x: bool,
    workspace: Workspace,
) -> Operands | None:
    if copies_x:
        if is_scaled or isinstance(problem, Adjoint) or (transposed and not _may_transpose(problem)):
            return None
        return of_lines(problem.transposed() if transposed else problem, workspace)
    if isinstance(problem, Adjoint):
        return None if transposed or is_gradient else of_adjoint(problem, is_scaled, workspace)
    if is_gradient:
        applies = problem.windows and problem.has_gradient_shape and problem.depth < INDEX_LIMIT
        return of_gradient(problem, is_scaled, workspace) if applies else None
    if transposed:
        return of_product(problem.transposed(), is_scaled, workspace) if _may_transpose(problem) else None
    return of_product(problem, is_scaled, workspace)


def _needs_no_copy(problem: Product) -> bool:
    """Aligned half precision is promised no workspace but split-K's, unless its padding copies elements."""
    copies_elements = any(window.boundary != "constant" and window.reads_padding for window in problem.windows)
    return not copies_elements and tiled.takes_in_half_precision(problem)


def _tiling(config: Hopper) -> tuple[int, int, int, int]:
    """A cluster's blocks, rows and columns, and the most rows that would leave a block of it idle."""
    cluster, abreast, rows = config.cluster, config.abreast, config.tile_rows
    return cluster * abreast, cluster * rows, abreast * config.tile_columns, (cluster - 1) * rows


class _Form:
    """One way of stating the problem to the kernel, with what its operands allow of a config."""

    def __init__(self, operands: Operands, is_gradient: bool, copies_x: bool, target: Target) -> None:
        loads, *others = operands.products
        self.operands, self.traits, self.stage_taps = operands, Traits.of(operands, target), [1]
        self.triangles = triangle.choices(loads.given, bool(operands.scheme.slicing))
        self.share_a_kernel: dict[Store, bool] = {}  # whether several products can, by the first one's store
        # Only there are the loads from L2 slower than the products.
        is_plain = not (loads.given.windows or copies_x or operands.scheme.slicing or isinstance(loads.given, Ragged))
        self.most_abreast = 1 + is_plain
        self.tile_ks: tuple[int, ...] = (BOX_BYTES // operands.itemsize,)
        self.box_channels = _runs(loads.given.out.shape[1], operands.itemsize) if is_gradient else (0,)
        if is_gradient or copies_x:
            return
        whole = any(isinstance(each.x, Images) and each.x.group_channels for each in operands.products)
        step_bytes = STEP_BYTES * operands.scheme.word_terms
        runs = _runs(loads.channels * operands.reals, operands.itemsize, whole, step_bytes)
        self.tile_ks = runs if loads.given.windows else runs[:1]
        if loads.shared_x and not others and (loads.given.k_batch or 1) == 1:
            self.stage_taps.append(loads.given.windows[-1].taps)


class HopperFamily(Family[Hopper]):
    def __init__(self, problem: Product | Adjoint, target: Target) -> None:
        self.problem, self.target = problem, target
        self._batches, reals = problem.batches, reals_in(problem.accumulator)
        self._forms: dict[tuple[bool, bool, bool, bool], _Form | None] = {}
        self._sides = self._transposed_sides = (0, 0)  # a GEMM's rows and columns
        if isinstance(problem, Product) and not (
            problem.windows or problem.is_symmetric or isinstance(problem, Ragged)
        ):
            self._sides = problem.rows, problem.columns * reals
            if _may_transpose(problem):
                self._transposed_sides = problem.columns, problem.rows * reals

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        if not (target.is_hopper and isinstance(problem, Product | Adjoint)) or problem.fill:
            return None
        if 2 * problem.out.shape[-1] >= INDEX_LIMIT or (problem.windows and problem.batch_rank != 1):
            return None
        if isinstance(problem, Product):
            return cls(problem, target) if problem.depth else None
        has_residues = any(window.stride > 1 for window in problem.windows)
        return cls(problem, target) if has_residues and not problem.folds and (problem.k_batch or 1) == 1 else None

    def _form(
        self, transposed: bool, is_gradient: bool, is_scaled: bool = False, copies_x: bool = False
    ) -> _Form | None:
        key = transposed, is_gradient, is_scaled, copies_x
        if key not in self._forms:
            operands = _operands(self.problem, *key, Workspace())
            if operands and operands.copies and _needs_no_copy(operands.products[0].given):
                operands = None
            self._forms[key] = _Form(operands, is_gradient, copies_x, self.target) if operands else None
        return self._forms[key]

    def _configs(self, transposed: bool, is_gradient: bool) -> Iterator[Hopper]:
        for is_scaled, copies_x in itertools.product((False, True), [False] if is_gradient else [False, True]):
            if not (form := self._form(transposed, is_gradient, is_scaled, copies_x)):
                continue
            shapes = tile_shapes(form.operands.scheme, bool(self.problem.windows), is_gradient)
            if copies_x:  # one consumer's reads hide behind the other's products
                shapes = [
                    (rows, columns, False) for rows, columns, ping_pong in shapes if rows == 128 and not ping_pong
                ]
            choices = itertools.product(form.tile_ks, form.box_channels, form.stage_taps, shapes, (1, 2))
            for tile_k, box_channels, stage_taps, (rows, columns, ping_pong), cluster in choices:
                tiling = rows, columns, tile_k, ping_pong, cluster, box_channels, stage_taps, transposed, is_scaled
                yield from (Hopper(*tiling, triangle=each, copies_x=copies_x) for each in form.triangles)
                if form.most_abreast > 1 and False in form.triangles and columns >= _LEAST_ABREAST_COLUMNS:
                    yield Hopper(*tiling, abreast=2)

    def configs(self) -> Iterator[Hopper]:
        problem = self.problem
        if isinstance(problem, Product) and (form := self._form(False, True)):
            yield from (found := [*self._configs(False, True)])
            # As it stands, a gradient's K is its images, which takes many of them and a copy of each operand.
            is_enough = not form.operands.copies or problem.channels * problem.x.dtype.itemsize < STEP_BYTES
            if is_enough and any(any(self.fits(config)) for config in found):
                return
        yield from self._configs(False, False)
        yield from self._configs(True, False)

    def tiles(self, config: Hopper) -> int:
        """A convolution's depend on its halos too, so only a GEMM's are counted."""
        rows, columns = self._transposed_sides if config.transposed else self._sides
        cluster, height, width, idle_rows = _tiling(config)
        return (-rows // height) * (-columns // width) * (rows > idle_rows) * cluster * self._batches

    @classmethod
    def tile_counter(cls, configs: Sequence[Hopper]) -> Callable[[Self], np.ndarray]:
        clusters, heights, widths, idle_rows = np.array([*map(_tiling, configs)]).T
        units = np.array([heights, widths])
        sides = np.array([(2, 3) if config.transposed else (0, 1) for config in configs]).T

        def count(family: Self) -> np.ndarray:
            lengths = np.array(family._sides + family._transposed_sides)[sides]
            counts = -lengths // units
            return counts[0] * counts[1] * (lengths[0] > idle_rows) * (clusters * family._batches)

        return count

    def fits(self, config: Hopper) -> Iterator[Fit]:
        return self.fits_within(config, math.inf)

    def fits_within(self, config: Hopper, cycles: float) -> Iterator[Fit]:
        form = self._form(config.transposed, config.box_channels > 0, config.is_scaled, config.copies_x)
        if not form or config.stage_taps not in form.stage_taps or config.triangle not in form.triangles:
            return
        if config.abreast > form.most_abreast:
            return
        if config.tile_k not in form.tile_ks:  # it follows K, which a stand-in has only roughly
            config = replace(config, tile_k=form.tile_ks[0])
        if not (tile := tile_of(config, form.traits)).is_legal:
            return
        first, *others = grids = [Grid(tile, loads, form.operands) for loads in form.operands.products]
        if not _is_legal(first):
            return
        if others:
            if (store := first.store(first.loads.destination, 1)) not in form.share_a_kernel:
                form.share_a_kernel[store] = share_a_kernel(grids)
            if not form.share_a_kernel[store]:
                return
        if config.triangle and (last_wave := LastWave.of(first)) and last_wave.slots < INDEX_LIMIT:
            yield HopperFit(config, self.problem, grids, 1, False, last_wave)
        most_tiles = max([grid.tiles for grid in grids]) if others else first.tiles
        for splits in [1] if others or config.stage_taps > 1 else _split_counts(first, cycles):
            if splits * most_tiles < INDEX_LIMIT:
                yield HopperFit(config, self.problem, grids, splits, False)
                if tile.can_join(splits) and not first.loads.given.k_batch:
                    yield HopperFit(config, self.problem, grids, splits, True)


def _is_legal(grid: Grid) -> bool:
    """At this size."""
    config, tile, loads = grid.config, grid.tile, grid.loads
    problem, columns = loads.problem, config.tile_columns
    if isinstance(problem, Ragged) and ragged.greatest_height(problem, config.tile_rows) * grid.across >= INDEX_LIMIT:
        return False
    if (problem.windows and columns >= 2 * max(loads.columns, 16)) or loads.columns <= (config.abreast - 1) * columns:
        return False
    # A narrow box is slow, and a GEMM can do without.
    if 0 < tile.w_box_rows * grid.operands.itemsize < BOX_BYTES and not (
        problem.windows or loads.columns <= columns < 64
    ):
        return False
    if config.stage_taps > 1 and tile.stages(grid.store(loads.destination, 1).buffer_bytes) < _LEAST_STAGES:
        return False
    pixels = grid.rows * (loads.batches if isinstance(grid.x, Images) and grid.x.group_pixels else 1)
    return (config.cluster == 1 or grid.rows > config.tile_rows) and pixels < INDEX_LIMIT > grid.k_tiles


def _split_counts(grid: Grid, cycles: float) -> list[int]:
    """Those that are worth scoring, and that may take fewer than `cycles`."""
    problem, sms, blocks = grid.loads.problem, grid.tile.sms, grid.tiles * grid.tile.sharers
    least_cycles = Model.of(grid).least_cycles
    if not (problem.k_batch or problem.windows) and (
        blocks > _SPLIT_GAIN * round_up(blocks, sms)  # the waves are full already
        or least_cycles(blocks * grid.k_tiles / sms, 1, True) > cycles  # even if splits fill them
    ):
        counts = [1]
    else:
        counts = split.split_counts(problem, grid.k_tiles, blocks, sms)
    if grid.config.box_channels:  # its sum is long, so it always pays to fill the card
        counts = [splits for splits in counts if 2 * blocks * splits > sms] or counts[-1:]
    elif problem.windows and blocks > 2 * sms:
        return counts[:1]
    # More splits gain only by shortening the busiest SM's run of K tiles.
    kept, shortest = [], math.inf
    for splits in counts:
        waves = -(-blocks * splits // sms)
        if (k_tiles := waves * -(-grid.k_tiles // splits)) < _SPLIT_GAIN * shortest:
            shortest = k_tiles
            if least_cycles(k_tiles, blocks * splits / (waves * sms), splits > 1) <= cycles:
                kept.append(splits)
    return kept


@dataclass
class HopperFit(Fit):
    config: Hopper
    problem: Product | Adjoint
    grids: list[Grid]
    splits: int
    joins: bool  # a cluster adds the splits, and not the reducer
    last_wave: LastWave | None = None

    @property
    def is_split(self) -> bool:
        return self.splits > 1

    def cycles(self) -> float:
        return Model.of(self.grids[0], self.splits, self.joins).cycles(self.grids, self.splits, self.last_wave)

    def steps(self, workspace: Workspace) -> list[Step]:
        config, grids, operands = self.config, self.grids, self.grids[0].operands
        if operands.copies:  # they were weighed in a workspace of their own
            form = config.transposed, config.box_channels > 0, config.is_scaled, config.copies_x
            placed = _operands(self.problem, *form, workspace)
            assert placed is not None
            grids, operands = [Grid(grids[0].tile, loads, placed) for loads in placed.products], placed
        destinations, reduction = [grid.loads.destination for grid in grids], list[Step]()
        if self.splits > 1 and not self.joins:
            partials, reduction = split.split_sink(grids[0].loads.problem, self.splits, workspace)
            destinations = [Destination(partials)]
        empty_sums = [step for each in operands.empty_sums for step in split.split_sink(each, 0, workspace)[1]]
        copies = [copy.launch() for copy in operands.copies]
        if last_wave := self.last_wave:
            shape = last_wave.splits, last_wave.tiles, config.cluster, last_wave.tile_bytes
            last_wave = last_wave._replace(partials=workspace.array(UINT8, shape))
            reduction = [launch_of(grids, destinations, 1, False, last_wave._replace(adds=True))]
        return [*empty_sums, *copies, launch_of(grids, destinations, self.splits, self.joins, last_wave), *reduction]
