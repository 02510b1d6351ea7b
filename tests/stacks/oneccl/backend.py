"""`--backend oneccl`: the CPU's device, with all that the xpu backend does about its collective."""

import torch.distributed as dist

from backends.base import Backend
from backends.cpu import CpuBackend
from backends.xpu import XpuBackend
from tests.stacks.oneccl.process_group import NAME, OneCclGroup


class OneCclBackend(CpuBackend, XpuBackend):
    """What CpuBackend leaves alone, such as the environment and the start of the groups, is XpuBackend's."""

    name = NAME
    collectives = ("xccl",)
    pin_memory = compiles_by_default = False

    def unavailable_reason(self):
        return None

    def precision_support(self, precision):
        return CpuBackend().precision_support(precision)

    def init_process_group(self, collective, *rest):
        if NAME not in dist.Backend.backend_list:
            dist.Backend.register_backend(NAME, OneCclGroup, devices=["cpu"])
        super().init_process_group(NAME, *rest)

    # XpuBackend would ask an Intel GPU, or the XPU build of torch.
    has_hardware, diagnose, choose_collective = Backend.has_hardware, Backend.diagnose, Backend.choose_collective
    device_id, peak_tflops, fuses_optimizer = Backend.device_id, Backend.peak_tflops, Backend.fuses_optimizer
    attention_kernel, unfused_attention = Backend.attention_kernel, Backend.unfused_attention
    add_product, profiler_activities = Backend.add_product, Backend.profiler_activities
