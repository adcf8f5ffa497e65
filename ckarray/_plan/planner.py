"""From a problem to its schedule."""

from dataclasses import dataclass
from typing import Self, TypeVar

from .._problem.adjoint import Adjoint
from .._problem.chain import Chain
from .._problem.elementwise import Elementwise
from .._problem.exchange import Exchanged, shortened
from .._problem.overlap_add import OverlapAdd
from .._problem.pooling import Pooling
from .._problem.problems import Compound, Problem, Product, Ragged, Separable
from .._problem.upsampling import FewPhases, Upsampled
from .._problem.views import View, memory_order
from . import (
    bank,
    bundled,
    conversion,
    depthwise_gradient,
    few_filters,
    fft,
    fold,
    general,
    halo_product,
    hopper,
    narrow,
    narrow_gradient,
    overlap_save,
    overlaps,
    pieces,
    pointwise,
    reduced_product,
    search,
    split,
    stencil,
    tiled,
    upsampling,
)
from .copy_view import copy
from .elementwise import ELEMENTWISE
from .family import Config, OneWay, spread
from .morphology import MORPHOLOGY
from .pool_pass import Pass
from .pooling.compound import POOLING, UNPOOLING
from .pooling.footprint import FootprintFamily
from .ranks import RANKS
from .search import Families, Scored
from .steps import Schedule, Step
from .target import Target
from .thin import skinny, tiny
from .workspace import Workspace

AnyProblem = TypeVar("AnyProblem", bound=Problem)
_LONG_JOB_CYCLES = 2_000_000  # about a millisecond
_FFT_MARGIN = 1.15  # by which "auto" must expect an FFT to win, since direct sums are more accurate


@dataclass(frozen=True)
class InPasses(Config):
    route = "in passes"


class Passes(OneWay):
    """A compound problem as simpler ones, each by its own best kernel."""

    config: Config = InPasses()

    def __init__(self, problem: Compound, target: Target) -> None:
        self.problem, self.target = problem, target

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(problem, target) if isinstance(problem, Compound) else None

    def cycles(self) -> float:
        passes = self.problem.passes(Workspace().array)
        # A pass that writes parts of sectors makes the memory read them first, and write all of them again.
        rewriting = sum(2 * (spread(each.out) - 1) * self.target.memory_cycles(each.out) for each in passes)
        # What sharing kernels costs each pass would add up, and lose to a single kernel that is really slower.
        return rewriting + sum(choose(each, self.target, shares=False).cycles for each in passes)

    def steps(self, workspace: Workspace) -> list[Step]:
        steps: list[Step] = []
        for scored in self._sharing(self.problem.passes(workspace.array)):
            with workspace.scratch():
                steps += scored.fit.steps(workspace)
        return steps

    def _sharing(self, passes: list[Problem]) -> list[Scored]:
        """A stride's residue takes the kernel of a longer one, where that is good enough."""
        chosen = [choose(each, self.target) for each in passes]
        passes = [_simplified(each, self.target) for each in passes]
        depths = {place: each.depth for place, each in enumerate(passes) if type(each) is Product and each.is_residue}
        taken: dict[Config, Scored] = {}
        for place in sorted(depths, key=lambda place: (depths[place], place), reverse=True):
            shared = (search.refitted(each, passes[place], self.target) for each in taken.values())
            chosen[place] = next(
                (each for each in shared if each and search.is_near(each, chosen[place])), chosen[place]
            )
            taken.setdefault(chosen[place].fit.config, chosen[place])
        return chosen


@dataclass(frozen=True)
class ByOverlapAdd(Config):
    route = "a GEMM, then overlap-add"


class OverlapAddPasses(Passes):
    config = ByOverlapAdd()

    @classmethod
    def of(cls, problem: Problem, target: Target) -> Self | None:
        return cls(found, target) if (found := OverlapAdd.of(problem)) else None


class Converting(conversion.ConversionFamily):
    def choose(self, problem: Problem, like: Scored | None = None) -> Scored:
        return _like(like, problem, self.target)


class ReducedInPieces(reduced_product.PiecesFamily):
    def choose(self, problem: Problem, like: Scored | None) -> Scored:
        return _like(like, problem, self.target)


class FewFilters(few_filters.FewFiltersFamily):
    def choose(self, problem: Problem) -> Scored:
        return choose(problem, self.target)


CHAINS: Families = (bank.BankFamily, reduced_product.ResidentFamily, ReducedInPieces)
FAMILIES: Families = (
    hopper.HopperFamily,
    pointwise.PointwiseFamily,
    bundled.BundledFamily,
    stencil.StencilFamily,
    stencil.PiecesFamily,
    stencil.MarchingFamily,
    narrow.NarrowFamily,
    halo_product.HaloProductFamily,
    narrow_gradient.NarrowGradientFamily,
    depthwise_gradient.DepthwiseGradientFamily,
    skinny.SkinnyFamily,
    tiny.TinyFamily,
    tiled.TiledFamily,
    general.GeneralFamily,
    split.EmptySumFamily,
    fold.FoldFamily,
    overlaps.OverlapsFamily,
    *POOLING,
    *RANKS,
    *MORPHOLOGY,
    *UNPOOLING,
    FootprintFamily,
    fft.FftFamily,
    Converting,
    Passes,
    OverlapAddPasses,
    FewFilters,
)


def schedule(problem: Problem, target: Target, config: Config | None = None) -> Schedule:
    if not problem.out.size:
        return Schedule((), 0, "nothing to do: the result is empty")
    workspace = Workspace(problem.constant_slot)
    staged, before, after = _staged(problem, workspace)
    chosen = choose(staged, target) if config is None else _forced(config, fits(problem, target))
    held, route, cycles = workspace.nbytes, chosen.fit.config.route, chosen.cycles
    steps = chosen.fit.steps(workspace)
    if cut := _in_pieces(staged, target, chosen, steps, workspace.nbytes - held):
        _staged(problem, workspace := Workspace())
        steps, route, cycles = cut.steps(workspace), f"{route}, in {cut.count} pieces", cut.cycles
    misses_fft = config is None and _misses_fft(problem, target, cycles)
    setup = tuple(workspace.setup), workspace.kept_bytes
    return Schedule((*before, *steps, *after), workspace.nbytes, route, cycles, misses_fft, *setup)


def runs_whole(chain: Chain, target: Target) -> bool:
    """Whether a kernel that takes all of it is expected to beat its passes."""
    chain = _staged(chain, Workspace())[0]
    if Passes not in _families(chain):
        return True
    return any(family.of(chain, target) for family in CHAINS) and choose(chain, target).family is not Passes


def choose(problem: Problem, target: Target, shares: bool = True) -> Scored:
    if isinstance(problem, Elementwise):  # these families have too few kernels to need a shortlist
        return search.ranked(_families(problem), problem, target)[0]
    problem = _simplified(problem, target)
    if isinstance(problem, FewPhases) and problem.method == "fft":
        return search.ranked((Passes,), problem, target)[0]
    if isinstance(problem, Separable) and not problem.upsamples:
        # Passes take long to plan, and cannot win where one is done before they could write and read their sums.
        whole = search.best((stencil.MarchingFamily,), problem, target, shares)
        if whole and whole.cycles < 2 * target.launch_cycles + target.memory_cycles(problem.x, *[problem.out] * 3):
            return whole
    # An FFT's fixed cost is so high that one far behind on the stand-in can still win. So it has its own search.
    allows_fft = isinstance(problem, Product) and overlap_save.is_allowed(problem)
    by_fft = search.best((fft.FftFamily,), problem, target) if allows_fft else None
    if by_fft and _asks_for_fft(problem):
        return by_fft
    # A general kernel takes what the others refuse, but for an exchanged product.
    chosen = search.best(_families(problem), problem, target, shares) or search.ranked((Passes,), problem, target)[0]
    return by_fft if by_fft and _FFT_MARGIN * by_fft.cycles < chosen.cycles else chosen


def fits(problem: Problem, target: Target) -> list[Scored]:
    """The planner's choice, and then every legal fit by its estimate."""
    found = ranked(problem, target)
    return found and [choose(_staged(problem, Workspace())[0], target), *found]


def ranked(problem: Problem, target: Target) -> list[Scored]:
    """Every legal fit, by its estimate."""
    if not problem.out.size:
        return []
    problem = _simplified(_staged(problem, Workspace())[0], target)
    transforms = search.ranked((fft.FftFamily,), problem, target) if _asks_for_fft(problem) else []
    return transforms or search.ranked(_families(problem), problem, target)


def candidates(problem: Problem, target: Target) -> tuple[Config, ...]:
    return tuple(dict.fromkeys(each.fit.config for each in fits(problem, target)))


def _forced(config: Config, found: list[Scored]) -> Scored:
    for each in found:
        if each.fit.config == config:
            return each
    raise ValueError(f"config must be one of the plan's candidates, such as {found[0].fit.config}, not {config!r}")


def _families(problem: Problem) -> Families:
    if isinstance(problem, Elementwise):
        if not isinstance(problem, Chain):
            return ELEMENTWISE
        return CHAINS if reduced_product.is_too_large(problem) else (*CHAINS, Passes)
    if isinstance(problem, Upsampled) or problem.upsamples:
        return upsampling.PolyphaseFamily, upsampling.UpsampledFamily, Passes
    if isinstance(problem, Ragged):
        return hopper.HopperFamily, tiled.TiledFamily, general.GeneralFamily, Converting
    if isinstance(problem, Exchanged):  # only this kernel can keep its taps off the padding
        return stencil.StencilFamily, stencil.PiecesFamily
    if (found := OverlapAdd.of(problem)) and found.adjoint.has_many_passes:
        return narrow.NarrowFamily, OverlapAddPasses
    return FAMILIES


def _like(scored: Scored | None, problem: Problem, target: Target) -> Scored:
    """The same kernel, or the best where that is not legal."""
    simplified = _simplified(problem, target)
    refitted = scored and scored.family in _families(simplified) and search.refitted(scored, simplified, target)
    return refitted or choose(problem, target)


def _in_pieces(
    problem: Problem, target: Target, chosen: Scored, steps: list[Step], nbytes: int
) -> pieces.Pieces | None:
    """For a product whose `steps` take too many bytes of workspace. The FFT has pieces and a bound of its own."""
    if nbytes <= pieces.SPARE_BYTES or not isinstance(problem := _simplified(problem, target), Product | Adjoint):
        return None
    if nbytes <= pieces.most_bytes(problem) or any(map(fft.is_own_step, steps)):
        return None
    cut = pieces.Pieces.within_bound(problem, target, lambda piece: _like(chosen, piece, target))
    return cut if cut.count > 1 else None


def _simplified(problem: Problem, target: Target) -> Problem:
    if type(problem) is Pooling:
        return Pass.of(problem, target).simplified()
    problem = shortened(problem)
    return problem.simplified() if type(problem) is Product else problem


def _asks_for_fft(problem: Problem) -> bool:
    return isinstance(problem, Product) and problem.method == "fft"


def _misses_fft(problem: Problem, target: Target, cycles: float) -> bool:
    def cost(product: Product) -> float:
        return choose(product, target).cycles

    return cycles > _LONG_JOB_CYCLES and overlap_save.is_missed(problem, cost, _LONG_JOB_CYCLES)


def _staged(problem: AnyProblem, workspace: Workspace) -> tuple[AnyProblem, list[Step], list[Step]]:
    """Kernels need aligned elements, and a result apart from their inputs. What lacks either goes by a temporary."""
    before: list[Step] = []
    after: list[Step] = []
    copies: dict[View, View] = {}  # a symmetric product's operands stay one

    def aligned(view: View) -> View:
        if view.alignment() >= view.dtype.itemsize or not view.size:
            return view
        if view not in copies:
            distinct = view.without_broadcast()
            temporary = workspace.array(view.dtype, distinct.shape, memory_order(view))
            before.append(copy(distinct, temporary, "aligns an input's elements"))
            copies[view] = temporary.broadcast_to(view.shape)
        return copies[view]

    out = problem.out
    if problem.aliased or out.alignment() < out.dtype.itemsize:
        distinct = out.without_broadcast()  # a grouped GEMM's is broadcast along its groups
        result = workspace.array(out.dtype, distinct.shape, memory_order(out))
        reason = "overlaps an input" if problem.aliased else "is misaligned"
        after.append(copy(result, distinct, f"fills out, which {reason}"))
        out = result if distinct == out else result.broadcast_to(out.shape)
    return problem.with_inputs(aligned).changed(out=out), before, after
