import subprocess
import sys
from importlib import import_module
from pkgutil import iter_modules

import draftsmith


def test_a_head_and_its_loss_load_without_transformers():
    program = "import sys, draftsmith.heads.proofs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "draftsmith.heads.eagle3.model" in loaded
    assert not {"transformers", "pydantic", "datasets", "accelerate"} & set(loaded)


def test_importing_a_part_of_the_library_hides_no_public_function():
    """Python would put a subpackage called `evaluate` in the place of the function of that name."""
    for module in iter_modules(draftsmith.__path__):
        if module.ispkg:
            import_module(f"draftsmith.{module.name}")
    assert all(callable(getattr(draftsmith, name)) for name in draftsmith.__all__)
