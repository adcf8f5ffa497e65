"""The Hopper kernel's configs (cuda_src/kernels/product_hopper.cu)."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..._problem.adjoint import Adjoint
from ..._problem.problems import Problem, Product
from .. import split, tiled
from ..arguments import INDEX_LIMIT
from ..arithmetic import Arithmetic
from ..family import Config, round_up
from ..output import Output
from ..steps import Step
from ..target import Target
from ..workspace import Workspace
from . import cost
from .launch import launch_of, share_a_kernel
from .operands import Operands, of_adjoint, of_gradient, of_product
from .tensor_maps import Images, im2col_walks
from .tiling import Store, Tile, Tiling, main_registers, slid
from .wgmma import STEP_BYTES

_RUN_BYTES = (128, 64, 32)  # of adjacent elements in a tile, which the swizzles allow
_MOST_BOXES = 8  # of a gradient's tile; a producer holds the tap of each in its registers
_MOST_SLIDES, _MOST_HALO = 9, 64  # taps, and the lines that they add to a tile
_LEAST_STAGES = 3
_FEW_ROWS = 1024
_MOST_REGISTERS = 192  # of a consumer's thread, for sums and operands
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
_GEMM_TILES = ((256, 160, False),)  # its sums leave no registers to promote them into
_GRADIENT_TILES = ((192, 128, True),)  # three taps of 64 channels


@dataclass(frozen=True)
class Hopper(Tile, Config):
    route = "tensor cores (TMA + wgmma)"

    transposed: bool

    def cycles(self, problem: Product | Adjoint, target: Target) -> float:
        operands = _surveyed(problem, self.transposed, bool(self.box_channels))
        assert operands is not None
        return cost.cycles(_tilings(self, operands, target))

    def steps(self, problem: Product | Adjoint, target: Target, workspace: Workspace) -> list[Step]:
        operands = _prepared(problem, self.transposed, bool(self.box_channels), workspace)
        assert operands is not None
        tilings = _tilings(self, operands, target)
        outputs = [split.split_output(tiling.problem, self.parts, workspace) for tiling in tilings]
        empty = [step for each in operands.empty_sums for step in split.split_output(each, 0, workspace)[1]]
        launch = launch_of(tilings, [output for output, _ in outputs])
        return [*empty, *operands.packing, launch, *outputs[0][1]]


def _prepared(problem: Product | Adjoint, transposed: bool, gradient: bool, workspace: Workspace) -> Operands | None:
    if isinstance(problem, Adjoint):
        return of_adjoint(problem, workspace)
    if gradient:
        return of_gradient(problem, workspace)
    return of_product(problem.transposed() if transposed else problem, workspace)


@functools.lru_cache(maxsize=8)
def _surveyed(problem: Product | Adjoint, transposed: bool, gradient: bool) -> Operands | None:
    """The operands, which are the same for every tile."""
    return _prepared(problem, transposed, gradient, Workspace())


def _tilings(tile: Tile, operands: Operands, target: Target) -> list[Tiling]:
    return [Tiling(tile, loads, operands, target) for loads in operands.products]


def _runs(length: int, itemsize: int, whole: bool = False) -> list[int]:
    """The longest runs that waste little on the last one of `length` elements, then those that are fewer than they."""
    runs = [run for run in (run_bytes // itemsize for run_bytes in _RUN_BYTES) if not (whole and length % run)]
    thrifty = next(run for run in runs if round_up(length, run) <= 1.25 * round_up(length, runs[-1]))
    return [thrifty, *(run for run in runs if thrifty < run < 2 * length)]


def _boxes(operands: Operands, gradient: bool) -> list[tuple[int, int]]:
    """The choices of `tile_terms` and `box_channels`."""
    arithmetic, (loads, *_) = operands.arithmetic, operands.products
    if gradient:
        channels = loads.given.out.shape[1]
        return [(_RUN_BYTES[0] // arithmetic.itemsize, box) for box in _runs(channels, arithmetic.itemsize)]
    whole = any(isinstance(each.x, Images) and each.x.group_channels for each in operands.products)
    choices = _runs(loads.channels * arithmetic.reals, arithmetic.itemsize, whole)
    return [(terms, 0) for terms in choices[: None if loads.given.windows else 1]]


def _slides(operands: Operands, gradient: bool) -> list[int]:
    loads, *others = operands.products
    if gradient or others or not isinstance(loads.x, Images) or (loads.given.k_batch or 1) > 1:
        return [1]
    last = loads.x.windows[-1]
    slides = last.stride == 1 and 1 < last.taps <= _MOST_SLIDES and last.span <= _MOST_HALO
    return [1, last.taps] if slides and im2col_walks(slid(loads.x).windows) else [1]


def tiles(arithmetic: Arithmetic, convolves: bool = False) -> Iterator[tuple[int, int, bool]]:
    """The rows, columns and ping-pong of those that fit a consumer's registers."""
    for ping_pong, shapes in ((False, _SHARED_TILES), (True, _PING_PONG_TILES)):
        for rows, columns in shapes:
            if main_registers(rows, columns, ping_pong, arithmetic) <= _MOST_REGISTERS:
                yield rows, columns, ping_pong
    if convolves:
        yield from _NARROW_TILES
    elif not arithmetic.promotes:
        yield from _GEMM_TILES


def _fits(tiling: Tiling) -> bool:
    tile, problem = tiling.tile, tiling.problem
    if tile.box_channels and tile.tile_rows > _MOST_BOXES * tile.box_channels:
        return False
    if problem.windows and tile.tile_columns >= 2 * max(problem.columns * tiling.arithmetic.reals, 16):
        return False
    if tiling.loads.w.transposed:  # a narrow box is slow, and a GEMM can do without
        least = STEP_BYTES if problem.windows or problem.columns <= tile.tile_columns < 64 else _RUN_BYTES[0]
        if tiling.w_box_lines * tiling.arithmetic.itemsize < least:
            return False
    elif tile.tile_columns % (8 * tile.cluster):
        return False
    if tile.slides > 1:
        store = tiling.store(Output.of(problem))
        if tiling.stages(store.buffer_bytes(problem.out.dtype.itemsize))[0] < _LEAST_STAGES:
            return False
    pixels = tiling.lines * (problem.batches if isinstance(tiling.x, Images) and tiling.x.group_pixels else 1)
    return (tile.cluster == 1 or tiling.lines > tile.tile_rows) and max(pixels, tiling.rounds) < INDEX_LIMIT


def _part_counts(tilings: list[Tiling]) -> list[int]:
    first, *others = tilings
    problem, processors, blocks = first.problem, first.target.sms, first.tiles * first.tile.cluster
    if others or first.tile.slides > 1:
        return [1]
    counts = sorted(split.split_counts(problem, first.rounds, blocks, processors))
    if first.tile.box_channels:  # its sum is long, so it always pays to fill the card
        return [parts for parts in counts if 2 * blocks * parts > processors] or counts[-1:]
    return counts[:1] if problem.windows and blocks > 2 * processors else counts


def _candidates(problem: Product | Adjoint, target: Target, transposed: bool, gradient: bool) -> Iterator[Hopper]:
    if (operands := _surveyed(problem, transposed, gradient)) is None:
        return
    if operands.packing and tiled.takes_in_half_precision(operands.products[0].given):
        return  # aligned half precision is promised no workspace but a split sum's
    shapes = [*tiles(operands.arithmetic, bool(problem.windows))]
    shapes += _GRADIENT_TILES if gradient and not operands.arithmetic.planes else ()
    agree: dict[Store, bool] = {}  # whether several products can share a kernel, by its store
    for (terms, box), slides, (rows, columns, ping_pong), cluster in itertools.product(
        _boxes(operands, gradient), _slides(operands, gradient), shapes, (1, 2)
    ):
        whole = Hopper(rows, columns, terms, ping_pong, cluster, 1, box, slides, transposed)
        first, *others = tilings = _tilings(whole, operands, target)
        if not _fits(first):
            continue
        if others:
            if (store := first.store(Output.of(first.problem))) not in agree:
                agree[store] = share_a_kernel(tilings)
            if not agree[store]:
                continue
        most = max(tiling.tiles for tiling in tilings)
        yield from (replace(whole, parts=parts) for parts in _part_counts(tilings) if most * parts < INDEX_LIMIT)


def candidates(problem: Problem, target: Target) -> Iterator[Config]:
    if not (target.is_hopper and isinstance(problem, Product | Adjoint)) or problem.fill:
        return
    if 2 * problem.out.shape[-1] >= INDEX_LIMIT or (problem.windows and problem.batch_rank != 1):
        return
    if isinstance(problem, Adjoint):
        if not problem.folds and (problem.k_batch or 1) == 1 and any(window.stride > 1 for window in problem.windows):
            yield from _candidates(problem, target, transposed=False, gradient=False)
        return
    if not problem.depth:
        return
    if problem.pixels < problem.taps and problem.depth < INDEX_LIMIT:
        yield from (found := [*_candidates(problem, target, transposed=False, gradient=True)])
        # As it stands, a gradient's terms are its images, which takes many of them and a copy of each operand.
        operands = _surveyed(problem, False, True)
        if found and operands and (not operands.packing or problem.channels * problem.x.dtype.itemsize < STEP_BYTES):
            return
    yield from _candidates(problem, target, transposed=False, gradient=False)
    # A wgmma has at least 64 rows but as few as 8 columns, TMA stores only along the columns, and in TF32 it is w that
    # takes a pass of its own. Columns also come in finer steps, which matters while the rows fill few tiles.
    wide = problem.rows < min(problem.columns, _FEW_ROWS if problem.x.dtype.itemsize < 4 else problem.columns)
    if not problem.windows and (wide or not problem.out.is_dense(-1)):
        yield from _candidates(problem, target, transposed=True, gradient=False)
