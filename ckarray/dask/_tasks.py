"""What runs on the workers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._front import intake
from .._front.calls import Request, run_request
from .._front.devices import AnyDevice
from .._problem.pooling import Pooling
from .._problem.views import Shape, contiguous_strides
from ._halos import ChunkRead, Segment
from ._whole import Whole, describe_block

Recipe = tuple[tuple[ChunkRead, ...], ...]  # for each axis of a tile; its pieces are in the order of their product


def _is_extension(dtype: np.dtype) -> bool:
    """Pieces of ml_dtypes' types are integers: CuPy cannot copy float8, and dask sends CuPy's bfloat16 as raw bytes."""
    return dtype.isbuiltin == 2


def refuse_mask(name: str, chunk: Any) -> None:
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(
            f"a chunk of {name} is a masked array, whose mask would be ignored; "
            f"pass dask.array.ma.filled({name}, value)"
        )


def cut(chunk: Any, name: str, dtype: np.dtype, shape: Shape, spans: Sequence[range], copy: bool) -> Any:
    """A piece of a chunk. As a copy it does not keep the chunk in memory."""
    refuse_mask(name, chunk)  # which the dask array need not declare
    device, (chunk,) = intake.take([name], [chunk])
    raw = _is_extension(dtype) and chunk.dtype == f"V{dtype.itemsize}"
    if chunk.shape != shape or (chunk.dtype.name != dtype.name and not raw):  # the Problem would misread its memory
        raise ValueError(
            f"a chunk of {name} is {chunk.dtype} of shape {chunk.shape}, but the dask array declares {dtype} of shape "
            f"{shape}; correct the dtype or chunks given where it was made, as in map_blocks"
        )
    piece = chunk[*(slice(span.start, span.stop) for span in spans), ...]
    if _is_extension(dtype):
        piece = piece.view(f"u{dtype.itemsize}")
    with device.current():
        return piece.copy() if copy else piece


def _halo_tile(device: AnyDevice, dtype: np.dtype, recipe: Recipe, pieces: Sequence[Any]) -> Any:
    """One array of the pieces. A single piece that lies as the tile does is not copied."""
    if type(pieces[0]) is np.ndarray:  # a list goes where the chunks are
        pieces = [*map(device.upload, pieces)]
    copies = [[copy for read in reads for copy in read.copies] for reads in recipe]
    tile, shape = pieces[0], tuple(max(entries.stop for entries, _ in along) for along in copies)
    if tile.shape != shape or any(len(along) > 1 or along[0][1].step == -1 for along in copies):
        tile = device.empty(shape, tile.dtype)
        for reads, piece in zip(itertools.product(*recipe), pieces, strict=True):
            for region in itertools.product(*(read.copies for read in reads)):
                entries, elements = zip(*region, strict=True)
                tile[entries] = piece[elements]
    return tile.view(dtype) if _is_extension(dtype) else tile


def block(
    whole: Whole, shape: Shape, segments: Sequence[Segment], recipes: Sequence[Recipe], *pieces: Sequence[Any]
) -> Any:
    """A chunk of the result, or of both results. There is a segment for each axis of the Problem's out."""
    device, _ = intake.take(["x"], pieces[0][:1])
    with device.current():
        tiles = {
            f"input {view.slot}": _halo_tile(device, view.dtype, recipe, array_pieces)
            for view, recipe, array_pieces in zip(whole.arrays, recipes, pieces, strict=False)
        }
        options = {"whole": whole, "shape": shape, "windows": tuple(segment.window for segment in segments)}
        result = run_request(Request(describe_block, tiles, options, None, whole.scalars, whole.trace))
        del tiles
        if isinstance(whole.problem, Pooling) and whole.problem.indices:
            return result[0], _in_whole(result[1], segments, whole.problem.index_strides)
    return result


def _in_whole(indices: Any, segments: Sequence[Segment], strides: Shape) -> Any:
    """Positions in a tile as those of the elements that they hold.

    The tile is first taken for a region of x, so each of its rows, planes and so on skips what it lacks of x's.
    """
    lengths = [segment.window.length for segment in segments]
    if 0 in lengths:
        return indices
    found = indices * strides[-1]
    found += sum(segment.runs[0].elements.start * stride for segment, stride in zip(segments, strides, strict=True))
    for axis, ((_, _, runs), unit) in enumerate(zip(segments, contiguous_strides((*lengths,), 1), strict=True)):
        if axis + 1 < len(lengths) and (skipped := strides[axis] - lengths[axis + 1] * strides[axis + 1]):
            found += indices // unit * skipped
        first = runs[0].elements.start
        for start, size, elements in runs:
            if elements != range(first + start, first + start + size):  # padding, or a dilated window's later tap
                at, step = indices // unit % lengths[axis] - start, elements.step * (len(elements) == size)
                found += (
                    (at * (step - 1) + (elements.start - first - start)) * strides[axis] * ((at >= 0) & (at < size))
                )
    np.copyto(found, -1, where=indices < 0)
    return found
