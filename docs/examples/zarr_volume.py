"""Blur and pool a Zarr volume that is larger than the workers' memory into another, on a dask LocalCluster.

    pip install ".[examples]"
    python docs/examples/zarr_volume.py [--folder DIR] [--cpu]

The volume is made first: bright beads in the dark, so that it takes little disk. Then each chunk is read once, given
a halo by its neighbours, filtered, pooled and written. With a GPU, the two workers share it.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster, progress

import ckarray.dask as ckd


class Sizes(NamedTuple):
    memory_limit: int  # of one worker, in bytes
    chunk: int  # a cube's edge


WORKERS = 2
SIZES = {"CPU": Sizes(400_000_000, 128), "GPU": Sizes(2_000_000_000, 256)}  # CUDA itself takes much of a worker's
BLUR = np.einsum("i,j,k", *[np.float32([0.25, 0.5, 0.25])] * 3)
WINDOW = 4


def blurred_and_pooled(volume):
    """Lazy. As a list, the filter goes wherever the chunks are."""
    blurred = ckd.convolve(volume, BLUR.tolist(), "same", boundary="reflect")
    return ckd.pool(blurred, WINDOW, op="mean")


def beads(memory, edge):
    """A float32 volume of over `memory` bytes."""

    def chunk(block_id):
        rng, values = np.random.default_rng(block_id), np.zeros((edge,) * 3, np.float32)
        values.flat[rng.integers(values.size, size=values.size // 1000)] = 1000
        return values

    layers = math.ceil(1.2 * memory / (4 * 3 * 3 * edge**3))
    return da.map_blocks(chunk, chunks=((edge,) * layers, (edge,) * 3, (edge,) * 3), meta=np.empty((0, 0, 0), "f4"))


def write(client, array, path):
    writing = client.compute(array.to_zarr(path, compute=False))
    progress(writing)
    writing.result()


def agrees(source, target):
    """With SciPy, from the volume's corner to past the point where eight chunks meet."""
    from scipy import ndimage

    count = source.chunks[0] // WINDOW + 4
    edge = count * WINDOW
    blurred = ndimage.convolve(source[: edge + 1, : edge + 1, : edge + 1], BLUR, mode="reflect")[:edge, :edge, :edge]
    expected = blurred.reshape((count, WINDOW) * 3).mean(axis=(1, 3, 5))
    return np.allclose(target[:count, :count, :count], expected, rtol=1e-5, atol=0)


def cupy_if_usable():
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else None
    except (ImportError, RuntimeError):
        return None


def run(folder, cupy):
    where = "GPU" if cupy else "CPU"
    limit, edge = SIZES[where]
    source, target = folder / "volume.zarr", folder / "pooled.zarr"
    # dask's own way to send or spill a CuPy array needs Numba or RMM.
    options = {"serializers": ["pickle"], "data": dict} if cupy else {}
    cluster = LocalCluster(
        n_workers=WORKERS, threads_per_worker=1, memory_limit=limit, dashboard_address=None, **options
    )
    with cluster, Client(cluster) as client:
        print(f"Making {source}")
        write(client, beads(WORKERS * limit, edge), source)

        volume = da.from_zarr(source)
        print(f"On the {where}: {volume.shape}, {volume.nbytes / 1e9:.1f} GB, by {WORKERS} workers of {limit / 1e9} GB")
        if cupy:
            pooled = blurred_and_pooled(volume.map_blocks(cupy.asarray)).map_blocks(cupy.asnumpy)
        else:
            pooled = blurred_and_pooled(volume)
        write(client, pooled, target)

    if not agrees(zarr.open_array(source, mode="r"), zarr.open_array(target, mode="r")):
        raise SystemExit("SciPy gives other values.")
    print(f"Wrote {pooled.shape} to {target}, and SciPy agrees")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--folder", metavar="DIR", type=Path, help="keep volume.zarr and pooled.zarr there")
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        if taken := [path for path in (folder / "volume.zarr", folder / "pooled.zarr") if path.exists()]:
            parser.error(f"{taken[0]} exists; remove it, or give another --folder")
        run(folder, None if args.cpu else cupy_if_usable())


if __name__ == "__main__":
    main()
