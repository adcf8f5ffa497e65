"""`convert`: what it keeps of a model, which calls it takes, and that training goes as before."""

import copy
import doctest
import math
import pickle
import sys

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn

from ckarray.torch import convert  # noqa: E402

on_gpu = pytest.mark.parametrize("place", ["gpu"], indirect=True)
on_cpu = pytest.mark.parametrize("place", ["cpu"], indirect=True)


class Square(nn.Conv2d):
    def __init__(self, channels):
        super().__init__(channels, channels, 3)


class Doubled(Square):
    def forward(self, x):
        return 2 * super().forward(x)


class UNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), nn.SiLU())
        self.down = nn.Sequential(nn.Conv3d(width, width, 3, 2, 1), nn.SiLU())
        self.up, self.last = nn.ConvTranspose3d(width, width, 2, 2), nn.Conv3d(2 * width, 1, 1)

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.up(self.down(x))], 1))


def assert_same_step(layer, converted, x, **options):
    results = []
    for model in (converted, layer):
        y = model(x, **options)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [(1, 2), "same"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@on_cpu
def test_padding_modes(place, always, ran, mode, padding):
    layer = nn.Conv2d(2, 4, (3, 4), padding=padding, padding_mode=mode, groups=2).double()
    assert_same_step(layer, convert(copy.deepcopy(layer)), torch.randn(2, 2, 5, 6).double().requires_grad_())
    assert len(ran) == 3


@on_cpu
def test_a_padding_mode_takes_the_pads_that_pytorch_does(place, always, ran):
    layer = nn.Conv2d(2, 2, 3, padding=(2, 1), padding_mode="circular").double()
    layer.padding = (0, 0)  # too late to count
    assert_same_step(layer, convert(copy.deepcopy(layer)), torch.randn(2, 2, 5, 6).double().requires_grad_())
    assert len(ran) == 3


@on_cpu
def test_a_transposed_layer_takes_its_output_size(place, always, ran):
    layer, x = nn.ConvTranspose1d(2, 3, 3, 3).double(), torch.randn(2, 2, 5).double().requires_grad_()
    assert_same_step(layer, convert(copy.deepcopy(layer)), x, output_size=[17])
    assert len(ran) == 3


@on_cpu
def test_the_model_stays_what_it_was(place, always, ran):
    model, x = nn.Sequential(Square(2), Doubled(2), nn.ConvTranspose2d(2, 2, 2)), torch.randn(1, 2, 6, 6)
    text, state, parameters, y, hooked = repr(model), model.state_dict(), [*model.parameters()], model(x), []
    with model[0].register_forward_hook(lambda *_: hooked.append(None)):
        assert convert(convert(model)) is model
        torch.testing.assert_close(model(x), y)
    assert (len(ran), len(hooked), repr(model)) == (2, 1, text)
    assert isinstance(model[0], Square)
    assert type(model[1]) is Doubled
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        ran.clear()
        torch.testing.assert_close(twin(x), y)
        assert len(ran) == 2
        assert twin[0].weight is not model[0].weight
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), y)


@on_cpu
def test_lazy_and_parametrized_layers(place, always, ran):
    normed, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3)), torch.randn(1, 2, 6)
    twin = convert(copy.deepcopy(normed))
    torch.testing.assert_close(copy.deepcopy(twin)(x), normed(x))
    nn.utils.parametrize.remove_parametrizations(twin, "weight")
    torch.testing.assert_close(twin(x), normed(x))
    lazy = convert(nn.LazyConv1d(2, 3))
    torch.testing.assert_close(lazy(x), lazy(x))
    assert len(ran) == 4


def test_a_call_that_stays_with_pytorch_reads_its_weight_once():
    torch.manual_seed(0)
    layer, x = nn.utils.parametrizations.spectral_norm(nn.ConvTranspose1d(8, 8, 3)), torch.randn(1, 8, 6)
    layer.parametrizations.weight.original.data.normal_()  # so that each power iteration shows
    assert torch.equal(convert(copy.deepcopy(layer))(x), layer(x))


def test_a_layer_that_could_never_gain_keeps_its_class():
    layers = nn.Conv2d(2, 2, 1, bias=False), nn.Conv2d(2, 2, 1), nn.Conv3d(2, 2, 1, bias=False)
    assert [type(layer) in (nn.Conv2d, nn.Conv3d) for layer in convert(nn.Sequential(*layers))] == [True, False, False]


def test_a_copy_keeps_a_class_that_was_given_later():
    layer = convert(nn.Conv1d(2, 2, 3))
    layer.__class__ = type("Wrapped", (type(layer),), {})
    assert type(copy.deepcopy(layer)) is type(layer)


def test_the_docstrings_example():
    assert doctest.testmod(sys.modules[convert.__module__]) == (0, 2)


def test_only_a_module_can_be_converted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not list"):
        convert([])


@pytest.mark.parametrize(
    ("layer", "shape", "dtype", "takers"),
    [
        ((32, 32, 3), (2, 32, 96, 96, 96), torch.float32, "Hopper"),
        ((32, 32, 3), (2, 32, 96, 96, 96), torch.bfloat16, "Hopper"),
        ((32, 32, 3), (1, 32, 8, 8, 8), torch.float32, ""),
        ((64, 64, 3), (32, 64, 56, 56), torch.float64, "Hopper"),
        ((256, 256, 3), (128, 256, 14, 14), torch.float16, ""),
        ((96, 96, 13, 1, 6, 1, 96), (32, 96, 64, 64), torch.bfloat16, "Hopper, others"),
        ((384, 384, 7, 1, 3, 1, 384), (64, 384, 14, 14), torch.bfloat16, ""),
    ],
)
@pytest.mark.parametrize("card", ["Hopper", "others"])
@on_cpu
def test_which_calls_are_taken(place, monkeypatch, layer, shape, dtype, takers, card):
    taken = []
    monkeypatch.setattr("ckarray.torch._choice._is_hopper", lambda _: card == "Hopper")
    monkeypatch.setattr("ckarray.torch._operators.compute", lambda *_: taken.append(True) or 0)
    monkeypatch.setattr(nn.functional, f"conv{len(shape) - 2}d", lambda *_: taken.append(False))
    convert(getattr(nn, f"Conv{len(shape) - 2}d")(*layer, dtype=dtype))(torch.empty((), dtype=dtype).expand(shape))
    assert taken == [card in takers]


@on_cpu
def test_a_converted_model_compiles_whole(place, ran, monkeypatch):
    monkeypatch.setattr("ckarray.torch._choice._is_hopper", lambda _: True)
    monkeypatch.setattr("ckarray.torch._choice._HOST_MICROSECONDS", 0)
    model = nn.Sequential(nn.Conv1d(2, 3, 3, padding="same"), nn.ConvTranspose1d(3, 2, 2, 2)).double()
    x = torch.randn(4, 2, 5).double().requires_grad_()
    assert_same_step(
        model, torch.compile(convert(copy.deepcopy(model)), fullgraph=True, dynamic=True, backend="aot_eager"), x
    )
    assert len(ran) == 6


def losses(model, clean, autocast):
    optimizer, found = torch.optim.Adam(model.parameters(), 2e-3), []
    torch.manual_seed(1)
    for _ in range(100):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = nn.functional.mse_loss(model(clean + 0.3 * torch.randn_like(clean)), clean)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found)


@on_gpu
@pytest.mark.parametrize(("manner", "tolerance"), [("eager", 1e-3), ("autocast", 3e-2), ("compiled", 1e-3)])
def test_a_u_net_follows_the_unconverted_ones_loss(place, ran, monkeypatch, manner, tolerance):
    monkeypatch.setattr("ckarray.torch._choice._HOST_MICROSECONDS", -math.inf)
    model = UNet(16).cuda()
    clean = nn.functional.interpolate(torch.randn(2, 1, 8, 8, 8, device="cuda"), scale_factor=4, mode="trilinear")
    converted = convert(copy.deepcopy(model))
    if manner == "compiled":
        converted = torch.compile(converted, fullgraph=True)
    ours, theirs = (losses(each, clean, manner == "autocast") for each in (converted, model))
    assert theirs[-1] < theirs[0] / 3
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=0)
    assert len(ran) == 100 * 11
