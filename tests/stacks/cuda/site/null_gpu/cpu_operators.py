"""The CPU's version of a CUDA operator: the same operator, unless the CPU lacks it or rounds more often."""

import functools
import itertools
import re

import torch

from null_gpu import attention

# A GPU does these in fp32 whatever the format, and rounds once. Most CPUs are also much faster that way.
_IN_FP32 = re.compile(r"(add|badd)?b?mm$|native_layer_norm|_fused_rms_norm|_(log_)?softmax")


@functools.cache
def cpu_version(operator):
    """A function of the operator's arguments, by name."""
    name = operator.overloadpacket.__name__
    if re.search("(cudnn|efficient|flash)_attention", name):
        return functools.partial(attention.backward if "backward" in name else attention.forward, operator)
    if name in _OWN:
        return functools.partial(_in_fp32, _OWN[name])
    if _IN_FP32.match(name):
        return functools.partial(_in_fp32, functools.partial(_without_formats, operator.overloadpacket.default))
    return operator


def _widened(value):
    is_narrow = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_narrow else value


def _in_fp32(function, /, *, out=None, grad_input=None, **arguments):
    result = function(**{name: _widened(value) for name, value in arguments.items()})
    target = grad_input if out is None else out
    return result if target is None else target.copy_(result)


def _without_formats(operator, /, *, out_dtype=None, **arguments):
    if "half_to_float" in arguments:
        arguments["half_to_float"] = False
    if "input_dtype" in arguments:
        arguments["input_dtype"] = arguments["grad_output"].dtype
    return operator(**arguments)


def _scaled_mm(self, mat2, scale_a, scale_b, bias=None, **_):
    return (self * scale_a) @ (mat2 * scale_b) + (0 if bias is None else bias)


def _grouped_mm(self, mat2, offs=None, **_):
    if offs is None:
        return self @ mat2
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    if mat2.dim() == 2:
        return torch.stack([self[:, group] @ mat2[group] for group in groups])
    result = self.new_full((len(self), mat2.size(2)), torch.nan)  # The kernel leaves rows of no group unwritten.
    for group, right in zip(groups, mat2, strict=True):
        result[group] = self[group] @ right
    return result


def _rms_norm(input, normalized_shape, weight, eps):
    mean_square = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def _rms_norm_backward(**arguments):
    return torch._decomp.decompositions._fused_rms_norm_backward(**arguments)


def _histc(self, **arguments):
    return self.double().histc(**arguments)  # The CPU counts no integers.


def _depthwise_convolution(self, weight, bias, stride, padding, dilation, **_):
    return torch.conv2d(self, weight, bias, stride, padding, dilation, groups=self.size(1))


def _convolution(self, weight, padding, stride, dilation, groups, **_):
    return torch.convolution(self, weight, None, stride, padding, dilation, False, [0] * len(stride), groups)


def _log_sigmoid_backward(grad_output, self, buffer):
    return grad_output * torch.sigmoid(-self)  # The CPU's own reads `buffer`, which CUDA leaves empty.


_OWN = {
    "cudnn_convolution": _convolution,
    "log_sigmoid_backward": _log_sigmoid_backward,
    "_conv_depthwise2d": _depthwise_convolution,
    "histc": _histc,
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
