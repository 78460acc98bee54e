import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.verifiers import save_verifier

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DRAFTSMITH_CACHE", str(tmp_path_factory.mktemp("token-cache")))
        # A developer's own login must not make the tests upload their runs.
        patch.setenv("NETRC", os.devnull)
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def verifier_folder(tmp_path_factory):
    """(family, template=None) -> the folder of a small verifier, which tests must not change."""
    return cache(lambda family, template=None: save_verifier(family, tmp_path_factory.mktemp(family), template))


@pytest.fixture(scope="session")
def reference_dir():
    if not os.environ.get("DRAFTSMITH_REFERENCE_DIR"):
        pytest.skip("needs other people's files, and DRAFTSMITH_REFERENCE_DIR is not set")
    return Path(os.environ["DRAFTSMITH_REFERENCE_DIR"])
