"""Every architecture that vLLM 0.36 serves with an Eagle3 head and that transformers has, as a small random model."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from draftsmith import UserError, check, export, train
from draftsmith.cli import main
from draftsmith.data.chat.builders import MODULES
from draftsmith.engine.architectures import EMBEDDINGS_NOT_SHARED
from tests.support import vllm
from tests.support.architectures import ARCHITECTURES, REFUSED, save_architecture
from tests.support.rows import random_rows, small_recipe, write_rows

pytestmark = pytest.mark.slow
TAKES_ONLY_TOKENS = "ErgoForCausalLM"


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != TAKES_ONLY_TOKENS])
def test_it_trains_and_passes_its_own_check_or_is_refused_with_the_reason(architecture, tmp_path, capsys, monkeypatch):
    verifier = save_architecture(architecture, tmp_path / "verifier")
    rows = random_rows(8)
    data = write_rows(tmp_path / "rows.jsonl", rows[2:])
    held_out = write_rows(tmp_path / "held_out.jsonl", rows[:2])
    settings = [f"data.validation={held_out}", "train.max_steps=2", "validation.max_tokens=6"]
    if architecture in MODULES:  # vLLM's own encoder builds its prompts, and may add a long instruction
        monkeypatch.setenv("PATH", vllm.environment()["PATH"])
        settings.append("data.max_length=1024")
    if architecture in REFUSED:
        with pytest.raises(UserError, match=REFUSED[architecture]):
            train(small_recipe(verifier, data, *settings))
        return

    main(["train", "--dry-run", f"verifier.name={verifier}", f"data.train={data}"])
    result = train(small_recipe(verifier, data, *settings))
    assert "Warning" not in capsys.readouterr().out

    verdict = check(result.head, prompts=held_out, max_tokens=6)
    expected = ["embeddings"] if architecture in EMBEDDINGS_NOT_SHARED else []
    assert [finding.topic for finding in verdict.findings] == expected
    assert verdict.counters == result.counters

    exported = export(result.head, tmp_path / "plain", format="plain", embeddings=True)
    assert exported.findings == []
    model = getattr(transformers, architecture).from_pretrained(verifier)
    table = getattr(model, "thinker", model).get_input_embeddings().weight
    assert torch.equal(load_file(exported.folder / "model.safetensors")["embed_tokens.weight"], table)


def test_a_verifier_whose_encoder_cannot_be_run_trains_on_tokens(tmp_path):
    verifier = save_architecture(TAKES_ONLY_TOKENS, tmp_path / "verifier")
    rows = [{"input_ids": list(range(first, first + 12)), "loss_mask": [0] * 6 + [1] * 6} for first in range(40, 48)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    main(["train", "--dry-run", f"verifier.name={verifier}", f"data.train={data}"])
    result = train(small_recipe(verifier, data, "train.max_steps=2", "validation.max_tokens=6"))
    assert check(result.head).ok
    assert export(result.head, tmp_path / "plain", format="plain", embeddings=True).findings == []
