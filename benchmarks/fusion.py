"""A `torch.compile` backend that has inductor plan its kernels for an H100, and enters them in a ledger.

No kernel is built or run. This uses inductor's private classes, and has been run with torch 2.11 and 2.14.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import sympy
import torch
from ledger import PRODUCTS_AND_ATTENTION, Ledger
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config, ir, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
H100 = {
    **{"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132, "warp_size": 32},
    **{"regs_per_multiprocessor": 65536, "max_threads_per_multi_processor": 2048, "max_threads_per_block": 1024},
}


class FusionPlanner:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.graphs = ledger, 0

    def __call__(self, graph: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Callable:
        """Inductor decomposes the graph and splits off its backward pass, and hands each half to `_plan`."""
        self.graphs += 1
        with config.patch(options), torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(graph, inputs, inner_compile=self._plan)

    def _plan(self, graph: fx.GraphModule, inputs: Sequence[Any], is_inference: bool = False, **more: Any) -> Callable:
        kernels = _fused_kernels(graph, inputs, is_inference)
        symbols = {n: value.node.expr for n, value in enumerate(inputs) if isinstance(value, torch.SymInt)}

        def run(arguments: list[Any]) -> Any:
            sizes = {symbol: arguments[number] for number, symbol in symbols.items()}
            for moved_bytes in kernels:
                self.ledger.costs[self.ledger.part].add_kernel(float(moved_bytes.subs(sizes)))
            # Running the graph gives its results their shapes, and counts its products and its attention.
            with patch.object(self.ledger, "in_compiled_graph", True), torch.autocast("cpu", enabled=False):
                return graph(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run


def _fused_kernels(graph: fx.GraphModule, inputs: Sequence[Any], is_inference: bool) -> list[sympy.Expr]:
    """The bytes that each kernel beside products and attention moves, as a function of the number of rows."""
    fake_mode = detect_fake_mode(inputs)
    with fake_mode:
        inputs = tree_map_only(Tensor, _on_cuda, list(inputs))
    _move(graph, CPU, CUDA)
    with _as_if_on_an_h100(), DebugContext(), V.set_fake_mode(fake_mode), torch.no_grad():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering = GraphLowering(graph, example_inputs=inputs, shape_env=fake_mode.shape_env, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            kernels = [_moved_bytes(node, lowering) for node in lowering.scheduler.nodes if _is_other_kernel(node)]
    _move(graph, CUDA, CPU)
    return kernels


def _is_other_kernel(node: scheduler.BaseSchedulerNode) -> bool:
    if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return False
    op = getattr(node.node, "op_overload", None)
    return not (op and (op.overloadpacket in PRODUCTS_AND_ATTENTION or op.namespace == "draftsmith"))


def _moved_bytes(node: scheduler.BaseSchedulerNode, lowering: GraphLowering) -> sympy.Expr:
    """Inductor counts each buffer at the size that it was compiled for, so each is scaled by its symbolic size."""
    total = sympy.Integer(0)
    for name, counted in node.get_read_write_buffer_accesses(include_reads=True, include_writes=True).items():
        elements = sympy.prod(lowering.get_buffer(name).get_size(), sympy.Integer(1))
        total += counted * elements / elements.subs(lowering.sizevars.shape_env.backed_var_to_val)
    return total


def _on_cuda(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)


def _move(graph: fx.GraphModule, source: torch.device, target: torch.device) -> None:
    for node in graph.graph.nodes:
        if node.kwargs.get("device") == source:
            node.update_kwarg("device", target)
    graph.recompile()


@contextmanager
def _as_if_on_an_h100() -> Iterator[None]:
    properties = DeviceProperties("cuda", 0, cc=90, **{k: v for k, v in H100.items() if k in DeviceProperties._fields})
    with ExitStack() as stack:
        for owner, name, answer in (
            (DeviceProperties, "create", properties),
            (torch.cuda, "get_device_properties", SimpleNamespace(**H100)),
            (torch.cuda, "get_device_capability", (9, 0)),
            (torch.cuda, "device", nullcontext()),
            (scheduler, "has_triton", True),
        ):
            stack.enter_context(patch.object(owner, name, return_value=answer))
        yield
