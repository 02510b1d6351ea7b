"""The private names of torch and transformers that sizing a model needs. tests/run/test_private.py names each."""

from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PretrainedConfig

__all__ = ["FakeTensorMode", "TorchDispatchMode", "uses_sdpa"]


def uses_sdpa(config: PretrainedConfig) -> bool:
    """Whether a built model's attention is transformers' own call of SDPA."""
    return config._attn_implementation == "sdpa"
