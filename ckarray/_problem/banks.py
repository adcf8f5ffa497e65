"""Filters that read the same x are a bank: the columns of one matrix product."""

from dataclasses import replace

from .problems import Product
from .views import Shape, View, merge_axes

_DENSE_WORTH = 4  # columns that are adjacent in out count as so many times as many


def with_widest_bank(product: Product) -> Product:
    """Batch axes along which x is broadcast join the columns where strides allow, or take their place if longer."""
    first, out = product.batch_rank, product.out
    shared = [axis for axis in range(first) if out.shape[axis] > 1 and not product.x.strides[axis]]
    if not shared or not product.depth:  # an empty sum only stores, which is fastest in out's own order
        return product
    own = [axis for axis in range(first) if out.shape[axis] > 1 and axis not in shared]
    order = sorted([*shared, -1], key=lambda axis: -abs(out.strides[axis]))
    views = product.w.arranged(range(first + 1)), out, *product.ds
    banks = merge_axes([out.shape[axis] for axis in order], [[view.strides[axis] for axis in order] for view in views])
    columns = max(banks, key=lambda bank: bank[0] * (_DENSE_WORTH if abs(bank[1][1]) == out.dtype.itemsize else 1))
    banks.remove(columns)
    banks = banks or [(1, (0,) * len(views))] * (not own)

    def with_batch(view: View, steps: Shape) -> View:
        shape = (*(view.shape[axis] for axis in own), *(length for length, _ in banks), *view.shape[first:])
        strides = (*(view.strides[axis] for axis in own), *steps, *view.strides[first:])
        return replace(view, shape=shape, strides=strides)

    def rearranged(view: View, place: int, column_axis: int) -> View:
        shape, strides = [*view.shape], [*view.strides]
        shape[column_axis], strides[column_axis] = columns[0], columns[1][place]
        view = replace(view, shape=tuple(shape), strides=tuple(strides))
        return with_batch(view, tuple(steps[place] for _, steps in banks))

    out, *ds = (rearranged(view, place, -1) for place, view in enumerate(views[1:], 1))
    x, w = with_batch(product.x, (0,) * len(banks)), rearranged(product.w, 0, first)
    return replace(product, x=x, w=w, out=out, ds=tuple(ds))
