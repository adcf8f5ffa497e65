"""What the command accepts. The library checks the values, since it has the better messages."""

import argparse
from typing import Any, NoReturn

from .. import __version__
from .._problem.geometry import PADDING_WORDS
from .._problem.layouts import DEFAULT, NAMED
from .._problem.pooling import INTERPOLATIONS
from .._problem.problems import BOUNDARIES, PRECISIONS
from .._problem.reductions import ROWS

_EXAMPLES = """examples:
  ckarray gemm 4096 4096 4096 --dtype bfloat16 --transpose-b
  ckarray conv 2  1 128 256 256  3 3  14 14  1 1  1 1  1 1  1 1
  ckarray pool 128 112 112 64 --layout channels_last --window 3 --stride 2 --padding 1

The exit code is 1 if a check fails, and 2 for bad input."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ckarray: {' '.join(message.split())}\n")


def _sizes(text: str) -> int | tuple[int, ...]:
    """`3` stands for every axis; `3,5` and `3,` give one for each."""
    try:
        return tuple(map(int, text.removesuffix(",").split(","))) if "," in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected an integer, or integers separated by commas, not {text!r}"
        ) from None


def _padding(text: str) -> str | int | tuple[int, ...]:
    return text if text.isalpha() else _sizes(text)


def defaults() -> argparse.Namespace:
    """For the options that may come before the command or after it, whose two parsers would overwrite each other."""
    return argparse.Namespace(json=False, cpu=False, dtype=None)


def parser() -> argparse.ArgumentParser:
    shared: dict[str, Any] = {"add_help": False, "argument_default": argparse.SUPPRESS}
    output = _Parser(**shared)
    output.add_argument("--json", action="store_true", help="print JSON, for scripts")
    run = _Parser(parents=[output], **shared)
    run.add_argument("--dtype", help="of the operands (default: float16 on a GPU, float32 on the CPU)")
    run.add_argument("--cpu", action="store_true", help="run on the CPU even if there is a GPU")
    product = _Parser(add_help=False)
    product.add_argument("--k-batch", type=int, help="split-K: the most splits of each sum")
    product.add_argument("--precision", default="auto", help=f"for float32 and complex64: {', '.join(PRECISIONS)}")

    top = _Parser(
        prog="ckarray",
        parents=[run],
        description="Run a problem on random data, time it, and check it against SciPy.\n"
        "With no command: a convolution, a GEMM and a pooling.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"ckarray {__version__}")
    commands = top.add_subparsers(dest="command")

    conv = commands.add_parser("conv", parents=[run, product], help="a grouped convolution")
    conv.add_argument(
        "sizes",
        nargs="+",
        help="the rank; G N K C; then for each axis the filter, input, strides, dilations, left pads and right pads",
    )
    conv.add_argument("--layout", choices=NAMED, default=DEFAULT)

    gemm = commands.add_parser("gemm", parents=[run, product], help="an M x K matrix times a K x N one")
    for name in "MNK":
        gemm.add_argument(name, type=int)
    gemm.add_argument("--batch", type=int, default=1, help="the number of products")
    gemm.add_argument("--transpose-a", action="store_true", help="store a by columns")
    gemm.add_argument("--transpose-b", action="store_true", help="store b by columns")

    pool = commands.add_parser("pool", parents=[run], help="a pooling")
    pool.add_argument("shape", nargs="+", type=_sizes, help="of the input")
    pool.add_argument("--window", type=_sizes, required=True, help="one integer, or one for each axis, as in 3,5")
    pool.add_argument("--op", choices=ROWS, default="max")
    pool.add_argument("--q", type=float, help="for --op quantile, from 0 to 1")
    pool.add_argument("--interpolation", choices=INTERPOLATIONS, default="linear", help="of a median or a quantile")
    pool.add_argument("--ddof", type=int, default=0, help="for --op var and std")
    pool.add_argument("--stride", type=_sizes, help="(default: the window)")
    pool.add_argument("--padding", type=_padding, default=0, help=f"integers, or one of {', '.join(PADDING_WORDS)}")
    pool.add_argument("--dilation", type=_sizes, default=1)
    pool.add_argument("--ceil-mode", action="store_true", help="round the output's lengths up")
    pool.add_argument("--axes", type=_sizes, help="the pooled axes (default: all, unless --layout names them)")
    pool.add_argument("--layout", choices=NAMED)

    for command in (conv, pool):
        command.add_argument("--boundary", choices=BOUNDARIES, default="constant", help="what the padding holds")
    for command in (conv, gemm, pool):
        command.add_argument("--out-dtype", help="of the result")
    commands.add_parser("info", parents=[output], help="describe the set-up, and what it lacks")
    return top
