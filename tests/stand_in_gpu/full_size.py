"""Models of full size on the stand-in GPU: the real compiler and the real allocator, without the large arithmetic."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tests.stand_in_gpu import kernels, libraries

MOST_COMPUTED_VALUES = 4096
H100 = {"multiprocessor_count": 132, "max_shared_mem": 232448, "mem_clock_rate": 2619000, "mem_bus_width": 5120}


@contextmanager
def without_arithmetic():
    """Inductor writes its Triton kernels for an H100, and none of them runs. Large float tensors hold no results."""
    import triton
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: H100),
    )
    triton.runtime.driver.set_active(driver)
    library = kernels.replace_cuda_kernels(shapes_only)
    # Padding is chosen by timing matrix products, and the caches would hand these kernels to a real GPU.
    settings = {"shape_padding": False, "force_disable_caches": True, "compile_threads": 1}
    with pytest.MonkeyPatch.context() as patch, torch._inductor.config.patch(settings):
        patch.setattr(torch, "compile", libraries.REAL_COMPILE)
        patch.setattr(triton_helpers, "set_driver_to_gpu", do_nothing)
        patch.setattr(CachingAutotuner, "precompile", do_nothing)
        patch.setattr(CachingAutotuner, "run", do_nothing)
        try:
            yield
        finally:
            library._destroy()
            torch.compiler.reset()


def do_nothing(*args, **kwargs):
    pass


def shapes_only(operator):
    computed = kernels.on_the_cpu(operator)
    name = kernels.name_of(operator)

    def kernel(*args, **kwargs):
        floats = [tensor for tensor in kernels.cuda_tensors(args, kwargs) if tensor.is_floating_point()]
        if all(tensor.numel() <= MOST_COMPUTED_VALUES for tensor in floats):
            try:
                return computed(*args, **kwargs)
            except IndexError:  # from an index that a skipped kernel should have written
                pass
        kernels.require_one_device(operator, args, kwargs)
        kernels.refuse_forbidden_wait(operator, args)
        if operator._schema.is_mutable and "out" not in kwargs:
            return args[0] if operator._schema.returns else None
        if name == "index":
            args = args[0], without_masks(args[1])
        results = operator.overloadpacket(*tree_map(as_meta, args), **tree_map(as_meta, kwargs))
        if "out" not in kwargs:
            return tree_map(allocated, results)
        if kwargs["out"].shape != results.shape:
            kwargs["out"].resize_(results.shape)
        return kwargs["out"]

    return kernel


def without_masks(indices):
    """The size of a masked result depends on the mask's values, which a meta tensor lacks."""
    numbers = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            numbers += index.nonzero().T
        else:
            numbers.append(index)
    return numbers


def as_meta(value):
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def allocated(value):
    return torch.empty_like(value, device="cuda") if isinstance(value, Tensor) else value
