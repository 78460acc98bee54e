import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftsmith.training.optimizer import Muon, build_optimizers, share_out
from draftsmith.training.schedule import schedule


@pytest.mark.parametrize("settings", [{"weight_decay": 0}, {"weight_decay": 20, "momentum": 0.5}])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_moves_a_matrix_as_torchs_own_does(shape, settings):
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([ours], torch.float32, **settings),
        torch.optim.Muon([theirs], adjust_lr_fn="match_rms_adamw", **settings),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()  # theirs rounds to bfloat16


@pytest.mark.parametrize("kind", ["muon", "adamw"])
def test_only_the_layers_matrices_decay(kind):
    head = torch.nn.ModuleDict(
        {
            "fc": torch.nn.Linear(4, 4, bias=False),
            "norm": torch.nn.RMSNorm(4),
            "lm_head": torch.nn.Linear(4, 9, bias=False),
        }
    )
    for weight in head.parameters():
        weight.data.fill_(1)
        weight.grad = torch.zeros_like(weight)
    for optimizer in build_optimizers(head, kind, torch.float32, 1, weight_decay=2.5):
        for group in optimizer.param_groups:
            group["lr"] = 0.1
        optimizer.step()
    assert {name: layer.weight.unique().item() for name, layer in head.items()} == {"fc": 0.75, "norm": 1, "lm_head": 1}


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=12), st.integers(1, 9))
def test_the_ranks_get_near_equal_shares_of_muons_work(shapes, world_size):
    # X X^T, its square, and that times X, for a matrix that lies on its long side.
    costs = [short * short * long + short**3 + short * short * long for short, long in map(sorted, shapes)]
    loads = [0] * world_size
    for cost, owner in zip(costs, share_out(shapes, world_size), strict=True):
        loads[owner] += cost
    assert max(loads) - min(loads) <= max(costs)
    assert world_size < len(shapes) or max(loads) == max(costs)


def test_the_schedule_rises_and_falls_and_wastes_no_update():
    assert [schedule(update, 6, 0.34) for update in range(6)] == pytest.approx([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25])
    assert schedule(0, 1, 0.05) == 1
