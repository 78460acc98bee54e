"""The fast paths on a machine without a GPU: a stand-in for the flash kernel, and compilers that are quick or wrong."""

from contextlib import contextmanager

import pytest
import torch
from torch._dynamo.utils import counters

from draftsmith.batch import flash
from tests.reference.flash import flash_on_the_cpu

COMPILE = torch.compile


@contextmanager
def cudas_attention():
    with flash_on_the_cpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(flash, "runs_on", lambda device, dtype: True)
        yield


def compile_with(backend, patch):
    """Start from no graphs. `aot_eager` is all of the compiler but its slow code generation."""
    torch.compiler.reset()
    counters.clear()
    if backend != "inductor":
        patch.setattr(torch, "compile", lambda function, options, **rest: COMPILE(function, backend=backend, **rest))


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


def miscompiling(marker, change):
    """A backend that applies `change` to the results of each graph whose code has `marker`, and runs the rest as is."""

    def backend(graph, inputs):
        return (lambda *tensors: change(list(graph(*tensors)))) if marker in graph.code else graph

    return backend
