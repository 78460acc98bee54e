"""Replaces each of ATen's CUDA kernels with one that checks its tensors' devices, and then runs the CPU's kernel."""

import warnings

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map

from tests.stand_in_gpu import attention

aten = torch.ops.aten
CPU = torch.device("cpu")
LIBRARIES = []  # torch takes a library's kernels out again when the library is collected

# These launch nothing, so their real CUDA code runs.
WITHOUT_A_KERNEL = {
    *("empty", "empty_strided", "as_strided", "view", "resize_", "set_", "_reshape_alias", "unfold", "view_as_real"),
    *("view_as_complex", "record_stream", "is_set_to", "is_pinned", "_fused_sdp_choice", "_efficientzerotensor"),
}
# These are registered for all devices at once, and launch kernels on CUDA.
FOR_ANY_DEVICE = {"copy_", "convolution"}
TAKE_HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
NEED_VALUES = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "bincount"}
NOT_ON_THE_CPU = attention.KERNELS | {
    aten.histc.default: lambda values, *bins: torch.histc(values.float(), *bins).to(values.dtype),
    aten._fused_rms_norm.default: decomposition_table[aten._fused_rms_norm.default],
    aten._fused_rms_norm_backward.default: decomposition_table[aten._fused_rms_norm_backward.default],
}


def replace_cuda_kernels(kernel_for):
    """`kernel_for(operator)` gives each operator's new kernel. Returns the library that holds them."""
    library = torch.library.Library("aten", "IMPL")
    LIBRARIES.append(library)
    with warnings.catch_warnings(action="ignore"):  # torch warns of every kernel that is replaced
        for full_name in torch._C._dispatch_get_all_op_names():
            namespace, _, short_name = full_name.partition("::")
            name, _, overload = short_name.partition(".")
            if namespace != "aten" or name in WITHOUT_A_KERNEL:
                continue
            if short_name in FOR_ANY_DEVICE or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA"):
                operator = getattr(getattr(aten, name), overload or "default")
                library.impl(operator, kernel_for(operator), "CUDA", allow_override=True)
    return library


def on_the_cpu(operator):
    def kernel(*args, **kwargs):
        require_one_device(operator, args, kwargs)
        refuse_forbidden_wait(operator, args)
        tensors = cuda_tensors(args, kwargs)
        aliases = {id(tensor): on_host(tensor) for tensor in tensors}
        for name in kwargs.keys() & {"out", "values", "indices"}:
            if isinstance(kwargs[name], Tensor) and not kwargs[name].numel():
                aliases[id(kwargs[name])] = on_host(kwargs[name]).clone()  # it has to grow, which an alias cannot
        host_args, host_kwargs = tree_map(lambda value: aliases.get(id(value), on_host(value)), (args, kwargs))

        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast("cpu", enabled=False):
            results = cpu_kernel(operator, args)(*host_args, **host_kwargs)

        device = tensors[0].device if tensors else kwargs["device"]
        originals = {id(aliases[id(tensor)]): tensor for tensor in tensors}
        return tree_map(lambda result: on_device(result, originals.get(id(result)), device), results)

    return kernel


def name_of(operator):
    return operator.overloadpacket.__name__


def cuda_tensors(args, kwargs):
    return [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_cuda]


def cpu_kernel(operator, args):
    for value, parameter in zip(args, operator._schema.arguments, strict=False):
        if isinstance(value, int | float) and str(parameter.type) == "Tensor":
            return operator.overloadpacket  # a number in a tensor's place needs another overload
    return NOT_ON_THE_CPU.get(operator, operator)


def on_host(value):
    """For a tensor, the same memory as a CPU tensor."""
    if isinstance(value, torch.device):
        return CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return None
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    memory = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device=CPU)
    return alias.set_(memory, value.storage_offset(), value.shape, value.stride())


def on_device(result, original, device):
    """`original` is the CUDA tensor that the kernel has written its result into, if there is one."""
    if not isinstance(result, Tensor):
        return result
    if original is None:
        original = torch.empty_like(result, device=device)
        on_host(original).copy_(result)
    elif original.shape != result.shape:
        on_host(original.resize_(result.shape)).copy_(result)
    return original


def require_one_device(operator, args, kwargs):
    name = name_of(operator)
    if name == "copy_":
        return
    if name in TAKE_HOST_INDICES and args[0].is_cuda:
        args = args[0], *args[2:]
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Generator) and value.device.type != "cuda":
            raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {operator}")
        if isinstance(value, Tensor) and not value.is_cuda:
            is_allowed = value.dim() == 0 or (name == "cat" and value.shape == (0,))
            if not is_allowed:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda and cpu")


def refuse_forbidden_wait(operator, args):
    """As the real kernels do after `torch.cuda.set_sync_debug_mode("error")`."""
    if waits_for_the_device(operator, args) and torch.cuda.get_sync_debug_mode() == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation: {operator}")


def waits_for_the_device(operator, args):
    name = name_of(operator)
    if name == "copy_":
        target, source, *non_blocking = args
        return target.is_cuda != source.is_cuda and target.numel() > 0 and not any(non_blocking)
    if name in TAKE_HOST_INDICES:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not index.is_cuda for index in indices)
    return name in NEED_VALUES or operator is aten.repeat_interleave.Tensor
