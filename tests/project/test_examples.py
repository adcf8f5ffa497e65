"""The code in docs. CKARRAY_TEST_WEIGHTS names ResNet-18's weights on a machine with no network."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from tests.support import sampling

DOCS = Path(__file__).parents[2] / "docs"


def load(name, *needed):
    for module in needed:
        pytest.importorskip(module, reason=f"{module}, of the examples extra, is missing")
    spec = importlib.util.spec_from_file_location(name, DOCS / f"examples/{name}.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    return example


@pytest.fixture(scope="module")
def resnet18():
    return load("resnet18", "huggingface_hub", "safetensors", "skimage")


@pytest.fixture(scope="module")
def weights_file(resnet18):
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return os.environ.get("CKARRAY_TEST_WEIGHTS") or resnet18.hf_hub_download(resnet18.MODEL, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub is out of reach, and CKARRAY_TEST_WEIGHTS is not set")


def test_resnet18_sees_a_cat_on_the_cpu(resnet18, weights_file, capsys):
    resnet18.main(["--cpu", "--weights", weights_file])
    where, best, *others = capsys.readouterr().out.splitlines()
    assert ("CPU" in where, "cat" in best, len(others)) == (True, True, 4)
    assert int(best.split()[2]) in resnet18.CATS


def test_resnet18_in_float16_agrees_with_timm_on_a_gpu(resnet18, weights_file):
    cupy = resnet18.cupy_if_usable()
    if not cupy:
        pytest.skip("no GPU")
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    weights, cat = resnet18.load_weights(weights_file), resnet18.load_image()
    images = np.concatenate([cat, cat[:, :, ::-1], cat[:, ::-1]])

    peer = timm.create_model("resnet18").eval()  # on the CPU, where float32 is never TF32
    peer.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    with torch.no_grad():
        expected = peer(torch.tensor(images).permute(0, 3, 1, 2)).numpy()

    logits = resnet18.ResNet18(weights, cupy, np.float16)(images)
    assert logits[0].argmax() in resnet18.CATS
    np.testing.assert_allclose(logits, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("where", ["CPU", "GPU"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("richardson_lucy", ["--iterations", "5"]),
        ("gabor_bank", []),
        ("peaks_and_pyramid", []),
        ("segment_nuclei", ["--shape", "32", "96", "96"]),
    ],
)
def test_a_filter_example_agrees_with_scipy_and_plots(name, arguments, where, tmp_path, capsys):
    example, plot = load(name, "matplotlib", "skimage"), tmp_path / "plot.png"
    if where == "GPU" and not example.cupy_if_usable():
        pytest.skip("no GPU")
    example.main([*arguments, "--plot", str(plot), *["--cpu"] * (where == "CPU")])
    assert where in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("where", ["CPU", "GPU"])
@pytest.mark.parametrize("name", ["rbf_kernel", "clusters", "ssim"])
def test_an_example_agrees_with_its_peer(name, where, capsys):
    example = load(name, *["skimage"] * (name == "ssim"))
    if where == "GPU" and not example.cupy_if_usable():
        pytest.skip("no GPU")
    example.main(["--cpu"] * (where == "CPU"))  # exits if it does not
    assert where in capsys.readouterr().out


@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_the_rbf_kernel_keeps_its_digits_far_from_the_origin(executor, offset):
    example, rng = load("rbf_kernel"), np.random.default_rng(0)
    a, b = (rng.normal(offset, 1, (count, 4)).astype(np.float32) for count in (50_000, 3))
    got = executor.get(example.rbf_kernel(executor.put(a), executor.put(b), 0.25))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, np.exp(-0.25 * cdist(a, b, "sqeuclidean")), rtol=0, atol=example.TOLERANCE)


@pytest.mark.parametrize("where", ["CPU", "GPU"])
def test_gradient_descent_fits_the_filters(where, capsys):
    example = load("fit_filters")
    if where == "GPU" and not example.cupy_if_usable():
        pytest.skip("no GPU")
    example.main(["--cpu"] * (where == "CPU"))  # exits if it does not
    assert where in capsys.readouterr().out


@pytest.mark.parametrize("where", ["CPU", "GPU"])
def test_a_volume_larger_than_the_workers_memory_goes_from_zarr_to_zarr(where, tmp_path, capsys, monkeypatch):
    example = load("zarr_volume", "distributed", "zarr")
    if where == "GPU" and not example.cupy_if_usable():
        pytest.skip("no GPU")
    if where == "CPU" and not sampling.every_case:
        monkeypatch.setattr(example, "WORKERS", 1)  # which halves the volume
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)  # a heap that is kept would count against the workers' limit
    example.main(["--folder", str(tmp_path), *["--cpu"] * (where == "CPU")])  # exits unless SciPy agrees
    printed = capsys.readouterr().out
    assert where in printed
    assert printed.count("100% Completed") >= 2
    source, target = (example.zarr.open_array(tmp_path / name, mode="r") for name in ("volume.zarr", "pooled.zarr"))
    assert source.nbytes > example.WORKERS * example.SIZES[where].memory_limit
    assert target.nchunks_initialized == source.nchunks


def test_richardson_lucy_sharpens(executor):
    example = load("richardson_lucy", "matplotlib", "skimage")
    truth = example.skimage.data.camera()[120:168, 230:294] / 255
    blurred, psf = example.defocused(truth)
    sharp = executor.get(example.deconvolve(executor.put(blurred), executor.put(psf), 10))
    assert example.psnr(sharp, truth) > example.psnr(blurred, truth) + 2
