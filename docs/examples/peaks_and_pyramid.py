"""Find the galaxies in a photograph as local maxima, build a uint16 pyramid of it, and check both against scikit-image.

    pip install ".[examples]"
    python docs/examples/peaks_and_pyramid.py [--plot FILE] [--cpu]

A peak is a pixel that wins the window around itself. The indices tell that, and on a saturated plateau they leave one
pixel where a comparison of values would leave them all.
"""

import argparse

import numpy as np
import skimage.data
from matplotlib.figure import Figure
from scipy import ndimage
from skimage.measure import block_reduce

import ckarray as ck

WINDOW = 31  # peaks are more than half of this apart
THRESHOLD = 40000
LEVELS = 5


def peaks(picture):
    """The sliding maximum, and the peaks' positions in `picture.ravel()`, where the picture lives: NumPy or CuPy."""
    highest, winners = ck.pool(picture, WINDOW, stride=1, padding="same", return_indices=True)
    bright = np.flatnonzero(picture > THRESHOLD)
    return highest, bright[winners.ravel()[bright] == bright]


def pyramid(picture):
    """Each level holds the means of 2 x 2 pixels, rounded once. An odd edge is the mean of what is there."""
    levels = [picture]
    while len(levels) < LEVELS:
        levels.append(ck.pool(levels[-1], 2, op="mean", ceil_mode=True, out_dtype="uint16"))
    return levels


def agrees(picture, highest, found, levels):
    halved = (np.rint(block_reduce(level.astype(float), 2, np.nanmean, cval=np.nan)) for level in levels)
    return (
        np.array_equal(highest, ndimage.maximum_filter(picture, WINDOW, mode="nearest"))
        and np.array_equal(picture.ravel()[found], highest.ravel()[found])
        and all(map(np.array_equal, levels[1:], halved))
    )


def plot(path, found, levels):
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid, shades = figure.add_gridspec(2, 4), {"cmap": "gray", "vmin": 0, "vmax": 65535}
    whole = figure.add_subplot(grid[:, :2], title=f"{len(found)} peaks in {WINDOW} x {WINDOW} windows")
    whole.imshow(levels[0], **shades)
    rows, columns = np.unravel_index(found, levels[0].shape)
    whole.scatter(columns, rows, s=40, facecolors="none", edgecolors="orange", linewidths=0.7)
    for place, level in enumerate(levels[1:]):
        title = f"Level {place + 1}: {level.shape[0]} x {level.shape[1]}"
        figure.add_subplot(grid[place // 2, 2 + place % 2], title=title).imshow(level, **shades)
    for axes in figure.axes:
        axes.set_axis_off()
    figure.savefig(path)


def cupy_if_usable():
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else None
    except (ImportError, RuntimeError):
        return None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", metavar="FILE", default="peaks_and_pyramid.png", help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    args = parser.parse_args(argv)

    cupy = None if args.cpu else cupy_if_usable()
    picture = skimage.data.hubble_deep_field().sum(axis=2, dtype="uint16") * 85
    there = cupy.asarray(picture) if cupy else picture
    highest, found, *levels = (array.get() if cupy else array for array in (*peaks(there), *pyramid(there)))

    print(f"On the {'GPU' if cupy else 'CPU'}: {len(found)} peaks in {picture.dtype} {picture.shape}")
    print(f"Pyramid: {', '.join(str(level.shape) for level in levels)}")
    if not agrees(picture, highest, found, levels):
        raise SystemExit("SciPy or scikit-image gives other values.")
    try:
        plot(args.plot, found, levels)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
