"""`convert`. A layer keeps its object and its state, and gets a subclass of its class, with the same name."""

import functools
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from ._choice import never_gains
from ._functional import convolve

Model = TypeVar("Model", bound=nn.Module)

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class _Converted:
    _original: type

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass has no importable name, so a pickle names the original."""
        if "_original" not in vars(type(self)):  # the layer has since been given yet another class
            return super().__reduce_ex__(protocol)
        return _blank, (self._original,), self.__getstate__()


class _Conv(_Converted):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding if self.padding_mode == "zeros" else self._reversed_padding_repeated_twice
        options = self.stride, padding, self.dilation, self.groups, self.padding_mode, None
        y = convolve(len(self.kernel_size), input, weight, bias, *options, if_faster=True)
        return self._original._conv_forward(self, input, weight, bias) if y is None else y


class _ConvTranspose(_Converted):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            return self._original.forward(self, input, output_size)
        rank, stride, padding, dilation = len(self.kernel_size), self.stride, self.padding, self.dilation
        extra = self._output_padding(input, output_size, stride, padding, self.kernel_size, rank, dilation)
        tensors = input, self.weight, self.bias  # read once: a parametrization such as spectral_norm steps at each read
        y = convolve(rank, *tensors, stride, padding, dilation, self.groups, "zeros", extra, if_faster=True)
        if y is None:
            return getattr(functional, f"conv_transpose{rank}d")(
                *tensors, stride, padding, extra, self.groups, dilation
            )
        return y


def _blank(original: type) -> Any:
    return object.__new__(_converted(original))


@functools.cache
def _converted(original: Any) -> type:
    """The class itself, unless it is a convolution that computes as PyTorch's does."""
    base = next((each for each in _LAYERS if issubclass(original, each)), None)
    if base is None or original.forward is not base.forward or original._conv_forward is not base._conv_forward:
        return original
    fields = {"_original": original, "__module__": __name__}
    if getattr(original, "cls_to_become", None):  # a lazy layer changes its class in its first call
        fields["cls_to_become"] = _converted(original.cls_to_become)
    return type(original.__name__, (_ConvTranspose if base in _LAYERS[3:] else _Conv, original), fields)


def convert(model: Model) -> Model:
    """Make a model's convolution layers run on ckarray's kernels, in each call that is expected to be faster there.

    Parameters
    ----------
    model : torch.nn.Module
        It is changed in place. Its parameters, ``state_dict``, hooks and ``isinstance`` stay as they were, and it can
        still be copied and pickled. A layer whose class has a ``forward`` of its own is left alone.

    Returns
    -------
    torch.nn.Module
        `model`.

    Examples
    --------
    >>> import torch, ckarray.torch
    >>> ckarray.torch.convert(torch.nn.Conv3d(1, 8, 3))
    Conv3d(1, 8, kernel_size=(3, 3, 3), stride=(1, 1, 1))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if not isinstance(module, _LAYERS):
            continue
        # Reading a parametrized bias could step it.
        if never_gains(module.kernel_size, module.groups, module._parameters.get("bias", True) is not None):
            continue
        kind: Any = type(module)
        if parametrize.is_parametrized(module):
            # Its class holds the parametrizations, and gives way to its base when they are removed.
            module.__class__ = type(kind.__name__, (_converted(kind.__bases__[0]),), dict(vars(kind)))
        else:
            module.__class__ = _converted(kind)
    return model
