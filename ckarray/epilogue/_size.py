"""How much machine code an epilogue makes, which is what decides the time to compile it."""

from .._problem import dtypes
from .._problem.program import Node, Program
from ._vocabulary import OPERATIONS

# Instructions on sm_90 for each use: in single and in double precision, and then the same of complex values. Those of
# a slow path that all uses share are left out, and branches count extra. Integers take the first two.
_ARITHMETIC = 1, 2, 4, 4
_SIZES = {
    name: sizes
    for names, sizes in {
        "maximum minimum relu leaky_relu hardswish": (4, 6),
        "abs": (1, 4, 50, 65),
        "sign": (6, 9, 200, 210),
        "divide": (18, 30, 100, 130),
        "floor_divide remainder": (130, 300),
        "power": (120, 250, 670, 1060),
        "hypot": (30, 65),
        "angle arctan2": (60, 150, 60, 150),
        "sqrt": (24, 40, 210, 260),
        "rsqrt": (4, 25, 340, 400),
        "exp": (10, 35, 200, 350),
        "sigmoid silu gelu_tanh": (12, 70),
        "expm1 elu": (30, 70, 500, 640),
        "log log2 log10": (27, 85, 290, 530),
        "log1p softplus": (35, 250, 400, 830),
        "sin cos tan": (180, 200, 330, 670),
        "sinh cosh tanh arctan erf": (20, 110, 340, 670),
        "arcsin arccos": (25, 120, 570, 1150),
        "arcsinh arccosh arctanh": (40, 250, 510, 990),
        "gelu": (50, 150),
    }.items()
    for name in names.split()
}


def node_size(program: Program, node: Node) -> int:
    if node.op not in OPERATIONS:
        return 0
    operand = program.nodes[node.inputs[-1]].dtype
    return _SIZES.get(node.op, _ARITHMETIC)[2 * (dtypes.kind(operand) == dtypes.COMPLEX) + dtypes.is_wide(operand)]


def size(program: Program) -> int:
    return sum(node_size(program, node) for node in program.nodes)
