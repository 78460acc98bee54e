"""Facts read from the source of vLLM releases that cannot run on this machine."""

import ast
import subprocess
import sys
from functools import cache
from zipfile import ZipFile


def download(version, folder):
    """The release's wheel, opened."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*command, f"vllm=={version}", "--dest", folder], check=True)
    return ZipFile(next(folder.glob(f"vllm-{version}*.whl")))


class Installed:
    """An installed vLLM, read as a wheel is."""

    def __init__(self, packages):
        self.packages = packages

    def namelist(self):
        return [str(path.relative_to(self.packages)) for path in self.packages.glob("vllm/**/*.py")]

    def read(self, name):
        return (self.packages / name).read_bytes()


def eagle3_support(wheel):
    """Each generative architecture in vLLM's registry -> whether its class inherits `SupportsEagle3`."""
    names = set(wheel.namelist())

    @cache
    def definitions(module):
        """Each name of the module -> its class, or the (module, name) that it is imported from."""
        path = module.replace(".", "/")
        file = f"{path}.py" if f"{path}.py" in names else f"{path}/__init__.py"
        found = {}
        for node in ast.walk(ast.parse(wheel.read(file))) if file in names else ():
            if isinstance(node, ast.ClassDef):
                found[node.name] = node
            elif isinstance(node, ast.ImportFrom):
                package = file.split("/")[: -node.level] if node.level else []
                origin = ".".join([*package, *filter(None, [node.module])])
                # Some models have a class for each platform. NVIDIA's decides.
                for alias in node.names:
                    if "nvidia" in origin or (alias.asname or alias.name) not in found:
                        found[alias.asname or alias.name] = origin, alias.name
        return found

    def inherits_flag(module, name):
        found = definitions(module).get(name)
        if name == "SupportsEagle3" or found is None:
            return name == "SupportsEagle3"
        if isinstance(found, tuple):
            return inherits_flag(*found)
        return any(inherits_flag(module, base.id) for base in found.bases if isinstance(base, ast.Name))

    tables = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS", "_TRANSFORMERS_SUPPORTED_MODELS")
    registry = {}
    for node in ast.parse(wheel.read("vllm/model_executor/models/registry.py")).body:
        if isinstance(node, ast.Assign) and node.targets[0].id in tables:
            registry |= ast.literal_eval(node.value)
    return {
        architecture: inherits_flag(module if "." in module else f"vllm.model_executor.models.{module}", name)
        for architecture, (module, name) in registry.items()
    }
