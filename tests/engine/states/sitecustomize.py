"""Lets the CPU build of vLLM write hidden states. Its connector asks for pinned memory and for CUDA events."""

import sys
from importlib.machinery import PathFinder


def fill_in(module):
    import torch

    empty_like = torch.empty_like
    torch.empty_like = lambda *arguments, pin_memory=False, **options: empty_like(*arguments, **options)
    module._EventPlaceholder.query = lambda self: True


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name != "vllm.v1.worker.cpu.shm":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), fill_in(module))
        return spec


sys.meta_path.insert(0, AfterImport())
