"""python -m tests.stand_in_gpu ARGUMENTS: run Python, and every Python that it starts, on a stand-in for a GPU.

Tensors really are `cuda` there, so autocast, the allocator, pinned memory and each library's code for CUDA are the
real ones. The CPU computes the numbers. It needs gcc, and torch's usual wheel for CUDA 13.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent


def build_runtime(folder):
    packages = Path(sysconfig.get_path("purelib"))
    library = Path(folder) / "libcuda.so.1"
    headers = ["-I", packages / "nvidia/cu13/include", "-idirafter", packages / "triton/backends/nvidia/include"]
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *headers, HERE / "runtime.c", "-o", library]
    subprocess.run(command, check=True)
    return library


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        variables = {
            "LD_PRELOAD": str(build_runtime(scratch)),
            "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parents[1])]),
            "TORCH_DISABLE_NATIVE_JIT": "1",  # torch would send some operators to Triton, whose kernels cannot run
            "HF_HUB_OFFLINE": "1",
        }
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | variables).returncode)
