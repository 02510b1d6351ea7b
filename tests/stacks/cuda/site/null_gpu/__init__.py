"""A GPU that exists only in software, under the real CUDA build of torch. docs/guides/checking.md has its limits.

library/ stands in for NVIDIA's libraries: it keeps memory, streams and graphs, and carries NCCL's data, but runs no
kernel. After each of torch's operators and Inductor's kernels, the modules here compute its results on the CPU.
"""

from null_gpu.bindings import counts, host_waits

__all__ = ["counts", "host_waits"]
