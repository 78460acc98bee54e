"""What takes the place of ATen's kernels, Triton and NCCL on the stand-in GPU."""

import os

import torch
import torch.distributed as dist

from tests.stand_in_gpu import kernels

REAL_COMPILE = torch.compile
REAL_INIT_PROCESS_GROUP = dist.init_process_group


def install():
    kernels.replace_cuda_kernels(kernels.on_the_cpu)
    torch.compile = compile_without_triton
    dist.init_process_group = init_without_nccl


def is_installed():
    return bool(kernels.LIBRARIES)


def compile_without_triton(function=None, *, options=None, backend="aot_eager", **settings):
    """This backend is all of the compiler but its code generation."""
    return REAL_COMPILE(function, backend=backend, **settings)


def init_without_nccl(backend=None, *, device_id=None, **settings):
    """gloo takes CUDA tensors too, which it copies through pinned memory."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return REAL_INIT_PROCESS_GROUP("gloo", **settings)
