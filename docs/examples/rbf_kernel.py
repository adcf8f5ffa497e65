"""Compute an RBF kernel matrix in one fused GEMM, and check it against SciPy.

    python docs/examples/rbf_kernel.py [--cpu]

exp(-gamma |a - b|²) is a function of the product a·b and of the two squared norms. It runs as the product's epilogue,
so the matrix is written once and needs no temporary of its size.

The points are centred first. |a|² + |b|² - 2 a·b is rounded at the size of the norms, so for points 1 apart and 1000
from the origin, float32 would keep about one digit of it. A shift changes no distance, and makes the norms small.
"""

import argparse

import numpy as np
from scipy.spatial.distance import cdist

import ckarray as ck

TOLERANCE = 1e-5  # float32 against float64, for values between 0 and 1


def gaussian(product, a_norm, b_norm, gamma):
    return np.exp(-gamma * np.maximum(a_norm + b_norm - 2 * product, 0))  # rounding can take a distance below 0


def rbf_kernel(a, b, gamma):
    """From (M, D) and (N, D) to (M, N), where the arrays live: NumPy or CuPy. A new gamma compiles nothing."""
    centre = a.mean(0, dtype=np.float64).astype(np.result_type(a.dtype, np.float32))  # a float32 sum would drift
    a, b = a - centre, b - centre
    return ck.gemm(a, b.T, ds=[(a * a).sum(1)[:, None], (b * b).sum(1), gamma], epilogue=gaussian)


def cupy_if_usable():
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else None
    except (ImportError, RuntimeError):
        return None


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    args = parser.parse_args(argv)

    cupy = None if args.cpu else cupy_if_usable()
    rng, features = np.random.default_rng(0), 64
    a, b = (rng.normal(100, 1, (count, features)).astype(np.float32) for count in (2000, 1500))
    gamma = 1 / features
    kernel = rbf_kernel(cupy.asarray(a), cupy.asarray(b), gamma).get() if cupy else rbf_kernel(a, b, gamma)

    error = np.abs(kernel - np.exp(-gamma * cdist(a, b, "sqeuclidean"))).max()
    print(f"On the {'GPU' if cupy else 'CPU'}: {a.shape} and {b.shape} to {kernel.dtype} {kernel.shape}")
    print(f"Largest difference from SciPy: {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(f"That is more than the {TOLERANCE} allowed.")


if __name__ == "__main__":
    main()
