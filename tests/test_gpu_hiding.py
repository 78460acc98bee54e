"""Only the tests marked `gpu` may see one."""

import os
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import pytest_configure


def test_this_process_and_its_children_see_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert not torch.cuda.is_available()


@pytest.mark.parametrize(
    ("marks", "visible"),
    [("not vllm and not slow and not gpu", ""), ("slow", ""), ("", ""), ("gpu", "3"), ("gpu and not slow", "3")],
)
def test_a_gpu_stays_visible_only_when_its_tests_are_asked_for(marks, visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    pytest_configure(SimpleNamespace(option=SimpleNamespace(markexpr=marks)))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible
