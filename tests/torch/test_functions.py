"""The six functions and their operators, against PyTorch's."""

import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

import ckarray.torch as ckt  # noqa: E402
from ckarray.torch import _operators  # noqa: E402

on_gpu = pytest.mark.parametrize("place", ["gpu"], indirect=True)
on_cpu = pytest.mark.parametrize("place", ["cpu"], indirect=True)


def draw(place, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=place, requires_grad=True) for shape in shapes]


def with_gradients(function, tensors, **options):
    y = function(*tensors, **options)
    weights = torch.arange(y.numel(), device=y.device).reshape(y.shape) % 5 - 2
    return y, *torch.autograd.grad(y, tensors, weights.to(y.dtype))


def random_call(seed):
    """A function's name, its tensors' shapes and its options."""
    rng = random.Random(seed)
    rank, transposed, groups = seed % 3 + 1, seed % 2, rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.randint(1, 3), rng.randint(1, 3)
    stride, padding, dilation, taps, lengths = (
        [rng.randint(*ends) for _ in range(rank)] for ends in [(1, 3), (0, 2), (1, 2), (1, 3), (5, 7)]
    )
    options = {"stride": stride, "padding": tuple(padding), "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(step) for step in stride]
    elif rng.random() < 0.4:
        options |= {"stride": np.int64(1), "padding": rng.choice(["same", "valid"]), "dilation": dilation[:1]}
    x = (*[2] * (rng.random() < 0.8), groups * inputs, *lengths)
    w = (groups * inputs, outputs, *taps) if transposed else (groups * outputs, inputs, *taps)
    return f"conv{'_transpose' * transposed}{rank}d", [x, w, groups * outputs][: rng.randint(2, 3)], options


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_values_and_gradients_are_pytorchs(place, ran, dtype):
    for seed in range(48 if place == "cpu" else 3):
        name, shapes, options = random_call(seed)
        tensors = draw(place, *shapes, dtype=getattr(torch, dtype))
        ours, theirs = (with_gradients(getattr(module, name), tensors, **options) for module in (ckt, F))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11)
        assert len(ran) == 3 * (seed + 1)


@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@on_cpu
def test_first_and_second_derivatives(place, ran, name, dtype):
    def layer(*tensors):
        return getattr(ckt, name)(*tensors, stride=2, padding=1, groups=2)

    tensors = draw(place, (2, 4, 5), (4, 2, 3), 4, dtype=dtype)
    assert torch.autograd.gradcheck(layer, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(layer, tensors, fast_mode=True)
    assert ran


@pytest.mark.parametrize("name", ["conv", "conv_bwd_data", "conv_bwd_weight"])
def test_the_operators_pass_opcheck(place, name):
    x, w, y = (2, 4, 6, 5), (6, 2, 3, 2), (2, 6, 3, 6)
    a, b, shape = {"conv": (x, w, y), "conv_bwd_data": (y, w, x), "conv_bwd_weight": (x, y, w)}[name]
    a, b, bias = draw(place, a, b, shape[1], dtype=torch.float32)
    arguments = a, b, bias if name != "conv_bwd_weight" else None, shape, True, (2, 1), (1, 0, 1, 1), (1, 1), 2, "wrap"
    torch.library.opcheck(getattr(torch.ops.ckarray, name).default, arguments)


@on_gpu
@pytest.mark.parametrize(("dtype", "groups"), [("float32", 1), ("float64", 1), ("bfloat16", 8), ("float64", 8)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_memory_format_is_pytorchs(place, monkeypatch, rank, dtype, groups):
    monkeypatch.setattr(_operators, "_launch", lambda *_: None)
    monkeypatch.setattr(_operators, "_prepare", lambda *_: None)
    x, w = draw(place, (2, 8, *[6] * rank), (8, 8 // groups, *[3] * rank), dtype=getattr(torch, dtype))
    xs, ws = ([each, each.movedim(1, -1).contiguous().movedim(-1, 1)] for each in (x, w))
    for name in (f"conv{rank}d", f"conv_transpose{rank}d"):
        for x in [*xs, xs[1][0], xs[1][:, :, 1:]]:
            for w in ws:
                ours, theirs = (getattr(module, name)(x, w, groups=groups).stride() for module in (ckt, F))
                assert ours == theirs, (name, x.stride(), w.stride())


@on_cpu
def test_one_axis_has_its_channels_last_if_the_weight_has(place):
    x, w = (each.mT for each in draw(place, (2, 6, 4), (8, 3, 4), dtype=torch.float32))
    ours = with_gradients(ckt.conv1d, [x, w])
    torch.testing.assert_close(ours, with_gradients(F.conv1d, [x, w]))
    assert [each.stride(1) for each in ours] == [1, 1, 1]
    assert ckt.conv1d(x, w.contiguous()).is_contiguous()


def test_channels_last_stays_so_and_gradients_follow_their_tensors(place):
    x, w = draw(place, (2, 4, 6, 6), (8, 4, 3, 3), dtype=torch.float32)
    x = x.to(memory_format=torch.channels_last)
    y, dx, dw = ours = with_gradients(ckt.conv2d, [x, w])
    torch.testing.assert_close(ours, with_gradients(F.conv2d, [x, w]), rtol=0, atol=1e-4)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert (dx.stride(), dw.stride()) == (x.stride(), w.stride())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(place, ran, dtype):
    tensors = [each.round() for each in draw(place, (2, 2, 6), (4, 2, 3), 4, dtype=torch.float32)]
    with torch.autocast(place, dtype):
        ours, theirs = (with_gradients(module.conv1d, tensors) for module in (ckt, F))
        assert ckt.conv1d(*(each.double() for each in tensors)).dtype == torch.float64
    assert ours[0].dtype == dtype
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert len(ran) == 4


@on_gpu
def test_tf32_follows_pytorchs_switch(place):
    x, w = draw(place, (8, 64, 32, 32), (64, 64, 3, 3), dtype=torch.float32)
    exact = F.conv2d(x.double(), w.double())
    for setting, least, most in ("ieee", 0, 1e-6), ("tf32", 1e-5, 2e-3):
        torch.backends.cudnn.conv.fp32_precision = setting
        assert least < (ckt.conv2d(x, w) - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiling_makes_one_graph(place, ran, dynamic):
    def layers(x, w, bias, module=ckt):
        return module.conv_transpose2d(module.conv2d(x, w, bias, 2, 1).sin(), w, stride=[2, 2], output_padding=1)

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for length in (7, 9)[: 1 + dynamic]:
        tensors = draw(place, (2, 3, length, 8), (4, 3, 3, 3), 4)
        torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(layers, tensors, module=F))
    assert len(ran) == 6 * (1 + dynamic)


@on_gpu
def test_a_graph_records_a_step_with_its_workspace(cp, place, ran):
    tensors = draw(place, (16, 8, 64, 64), (8, 8, 3, 3), 8)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with cp.cuda.using_allocator(lambda size: pytest.fail("CuPy's allocator was used")):
        with torch.cuda.stream(side):
            with_gradients(ckt.conv2d, tensors)
        with torch.cuda.graph(graph, stream=side):
            results = with_gradients(ckt.conv2d, tensors)
    assert any(runner.workspace_bytes for runner in ran)
    for _ in range(2):
        fresh = [each.detach().normal_().clone().requires_grad_() for each in tensors]
        graph.replay()
        torch.testing.assert_close(results, with_gradients(F.conv2d, fresh))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, w: m.conv1d(x, w, stride=0),
        lambda m, x, w: m.conv1d(x, w, stride=(1, 1)),
        lambda m, x, w: m.conv1d(x, w, stride=1.5),
        lambda m, x, w: m.conv1d(x, w, padding=-1),
        lambda m, x, w: m.conv1d(x, w, padding="full"),
        lambda m, x, w: m.conv1d(x, w, padding="same", stride=2),
        lambda m, x, w: m.conv1d(x, w, dilation=3),
        lambda m, x, w: m.conv1d(x, w, groups=2),
        lambda m, x, w: m.conv1d(x, w, groups=0),
        lambda m, x, w: m.conv1d(x, w, groups=1.5),
        lambda m, x, w: m.conv1d(x, w, groups=None),
        lambda m, x, w: m.conv1d(x, w, padding=[[1, 1]]),
        lambda m, x, w: m.conv1d(x, w.float()),
        lambda m, x, w: m.conv1d(x, w, w[0, 0]),
        lambda m, x, w: m.conv1d(x[0, 0], w),
        lambda m, x, w: m.conv1d(x.tolist(), w),
        lambda m, x, w: m.conv2d(x, w),
        lambda m, x, w: m.conv_transpose1d(x, w, output_padding=1),
        lambda m, x, w: m.conv_transpose1d(x, w, output_padding=None),
        lambda m, x, w: m.conv_transpose1d(x, w, padding="same"),
        lambda m, x, w: m.conv_transpose1d(x, w, padding=5),
    ],
)
@on_cpu
def test_a_bad_call_gets_pytorchs_error(place, ran, call):
    tensors = draw(place, (2, 4, 5), (4, 4, 3))
    with pytest.raises((RuntimeError, TypeError)) as theirs:
        call(F, *tensors)
    with pytest.raises(theirs.type) as ours:
        call(ckt, *tensors)
    assert str(ours.value)[:30] == str(theirs.value)[:30]  # the rest may list the arguments
    assert not ran


@pytest.mark.parametrize("option", [{"groups": 1.0}, {"stride": (1.0,)}, {"dilation": True}], ids=str)
@on_cpu
def test_a_bad_option_is_not_taken_for_an_equal_good_one(place, ran, option):
    tensors = draw(place, (2, 4, 5), (4, 4, 3))
    for calls in 1, 2:
        with pytest.raises(TypeError, match="conv1d"):
            ckt.conv1d(*tensors, **option)
        ckt.conv1d(*tensors, **{name: (1,) if name == "stride" else 1 for name in option})
        assert len(ran) == calls


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, *rest, **options):
        result = super().__torch_function__(function, *rest, **options)
        return 2 * result if function is F.conv1d else result


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x, w: m.conv1d(x[:0], w),
        lambda m, x, w: m.conv1d(x, w.as_subclass(Doubling)).relu_(),
        lambda m, x, w: m.conv_transpose1d(x, w, output_padding=1, dilation=2),
        lambda m, x, w: torch.func.grad(lambda w: m.conv1d(x, w).square().sum())(w),
        lambda m, x, w: torch.func.vmap(m.conv1d, (0, None))(x, w),
        lambda m, x, w: tangent(m.conv1d, x.detach(), w.detach()),
    ],
    ids=["empty", "subclass", "long output_padding", "grad", "vmap", "forward mode"],
)
@on_cpu
def test_what_the_operators_cannot_do_is_left_to_pytorch(place, call):
    tensors = draw(place, (2, 4, 5), (4, 4, 3))
    torch.testing.assert_close(call(ckt, *tensors), call(F, *tensors))


def tangent(function, x, w):
    forward = torch.autograd.forward_ad
    with forward.dual_level():
        return forward.unpack_dual(function(forward.make_dual(x, x.cos()), w)).tangent


@on_cpu
def test_batched_gradients_have_gradients(place, ran):
    x, w = draw(place, (1, 2, 3, 3), (2, 2, 2, 2), dtype=torch.float32)
    x, w = x.round().to(memory_format=torch.channels_last), w.round()

    def penalty(module):
        options = {"vectorize": True, "create_graph": True}
        jacobian = torch.autograd.functional.jacobian(lambda x: module.conv2d(x, w), x, **options)
        return jacobian, torch.autograd.grad(jacobian.square().sum() + w.sum(), w)

    torch.testing.assert_close(penalty(ckt), penalty(F), rtol=0, atol=0)
    assert ran


@on_cpu
def test_a_backward_pass_carries_a_tangent(place, ran):
    x, w = draw(place, (2, 4, 5), (4, 4, 3))
    ours, theirs = (
        tangent(lambda dy, y: torch.autograd.grad(y, w, dy)[0], y.detach(), y)
        for y in (ckt.conv1d(x, w), F.conv1d(x, w))
    )
    torch.testing.assert_close(ours, theirs)
    assert ran


@on_cpu
def test_a_dispatch_mode_sees_all_three_operators(place):
    seen = []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), options=None):
            seen.append(str(operator))
            return operator(*args, **options or {})

    x, w = (torch.randn(shape, requires_grad=True) for shape in ((1, 2, 5), (2, 2, 3)))
    with Watching():
        ckt.conv1d(x, w).sum().backward()
    assert {f"ckarray.{name}.default" for name in ("conv", "conv_bwd_data", "conv_bwd_weight")} <= {*seen}


def test_plain_tensors_skip_the_dispatcher(place, ran, monkeypatch):
    monkeypatch.setattr(_operators, "OPERATORS", {})
    ckt.conv2d(*draw(place, (1, 2, 5, 5), (2, 2, 3, 3), 2)).sum().backward()
    assert len(ran) == 3


@on_cpu
def test_lazy_views_are_resolved(place, ran):
    x, w = torch.randn(1, 2, 5, dtype=torch.complex128).conj(), torch.randn(2, 2, 3, dtype=torch.complex128)
    for operands in ((x, w), (x.imag, w.real)):
        torch.testing.assert_close(ckt.conv1d(*operands), F.conv1d(*operands))
    assert len(ran) == 2


def test_cpu_tensors_go_to_pytorch(ran):
    x, w = draw("cpu", (2, 4, 5), (4, 4, 3))
    assert torch.equal(ckt.conv1d(x, w), F.conv1d(x, w))
    assert not ran
