from dataclasses import replace

import pytest
import torch

from draftsmith.batch.packs import Sample, build_pack
from draftsmith.batch.states import OutputHead, VerifierIO
from draftsmith.heads.kinds import new_head, start_copying
from tests.support.heads import SMALL, with_flags

SPEC = replace(
    with_flags(SMALL, ["fc_norm", "norm_output"]),
    **{"hidden_size": 192, "head_dim": 64, "vocab_size": 2000, "draft_vocab_size": 2000},
    rope={"rope_type": "default", "rope_theta": 1e5},
)


@pytest.mark.parametrize("tied", [True, False])
def test_before_any_update_a_head_that_starts_copying_drafts_a_repeated_passage(tied):
    torch.manual_seed(0)
    table, (to_state, to_output) = torch.randn(2000, 192), torch.linalg.qr(torch.randn(2, 192, 192))[0]
    verifier_io = VerifierIO(table, OutputHead(table if tied else table @ to_output))

    def states(input_ids):
        return torch.cat([table[input_ids] @ to_state, torch.randn(len(input_ids), 384)], dim=1)

    head, passage = new_head(SPEC, torch.arange(2000), verifier_io), torch.randperm(2000)[:40]
    pack = build_pack([Sample(passage.tolist() * 2, [(40, 80)])])

    def share_right():
        drafts = head.draft(pack, states(pack.input_ids), table[pack.input_ids], 1)
        return (drafts[:, 0] == passage[1:]).float().mean()

    assert share_right() == 0
    seen = torch.randint(1000, (3000,))
    start_copying(head, verifier_io, seen, states(seen))
    assert share_right() > 0.3
