import re
import shutil
from dataclasses import replace

import pytest
import torch

from draftsmith import load_recipe, train
from draftsmith.batch.packs import Sample, build_pack
from draftsmith.batch.states import OutputHead, States
from draftsmith.cli import main
from draftsmith.heads.loss import Objective
from draftsmith.training.memory import USABLE_MEMORY, activation_bytes, estimate_memory
from draftsmith.verifier.config import derive_spec, read_config
from tests.support.heads import SMALL, random_head, with_flags
from tests.support.rows import chat, random_rows, small_settings, write_rows


def test_a_dry_run_needs_only_the_config(verifier_folder, tmp_path, capsys):
    shutil.copy(verifier_folder("qwen3_vl") / "config.json", tmp_path)
    main(["train", "recipe=qwen3vl_8b", "--dry-run", f"verifier.name={tmp_path}", f"output_dir={tmp_path}/run"])
    printed = capsys.readouterr().out
    # fc, q, k and v, o, the MLP, the output head, and seven norms.
    parameters = 64 * 192 + 128 * (128 + 64 + 64) + 64 * 128 + 3 * 64 * 96 + 320 * 64 + 7 * 64
    for wanted in ("2, 4, 5", f"{parameters:,} parameters", "head 2 x 32, verifier 2 x 32", "GB on each GPU"):
        assert wanted in printed
    assert "FineVision (textvqa): not prepared" in printed
    assert "Warning" not in printed
    assert not (tmp_path / "run").exists()


def test_a_dry_run_counts_prepared_tokens_and_warns_of_a_verifier_that_vllm_cannot_serve(
    verifier_folder, tmp_path, capsys
):
    words = [
        f"verifier.name={verifier_folder('gemma2')}",
        f"data.train={write_rows(tmp_path / 'a', [chat('a', 'bc'), chat('d', 'ef')])}",
    ]
    main(["prepare", *words])
    capsys.readouterr()
    main(["train", "--dry-run", *words])
    printed = capsys.readouterr().out
    assert ": 46 tokens" in printed
    assert "Warning: vLLM 0.36 will not start: its class for Gemma2ForCausalLM has no Eagle3 support" in printed


def test_a_dry_run_says_what_train_would_do_with_a_run_that_has_begun(verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(12))
    words = [*small_settings(verifier_folder("qwen3"), data, tmp_path / "run"), "train.max_steps=1"]

    def dry_run(*more):
        capsys.readouterr()
        main(["train", "--dry-run", *words, *more])
        return capsys.readouterr().out

    assert "keeps its own settings" not in dry_run()
    train(load_recipe("default", words))
    assert "keeps its own settings" in dry_run()
    assert "holds another run: train.max_steps was 1, and is now 2" in dry_run("train.max_steps=2")


@pytest.mark.parametrize(("steps", "flags"), [(1, ["fc_norm"]), (5, ["fc_norm", "norm_output", "qk_norm"])])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(steps, flags):
    spec, tokens = replace(with_flags(SMALL, flags), hidden_size=64, intermediate_size=192, head_dim=16), 1000
    teacher = OutputHead(torch.randn(spec.vocab_size, 64))
    objective = Objective(random_head(spec), teacher, steps=steps, step_decay=1, temperature=1, dtype=torch.bfloat16)
    final, kept = torch.randn(tokens - 2, 64), {}
    states = States(torch.randn(tokens, 192).bfloat16(), final, *teacher.summarise(final))

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        objective(build_pack([Sample([0] * tokens, [(1, tokens)])]), states, torch.randn(tokens, 64).bfloat16())
    # The CPU composes each RMSNorm of simple operations, and so keeps more than CUDA's fused kernel.
    assert 1 <= sum(storage.nbytes() for storage in kept.values()) / activation_bytes(spec, tokens, steps) < 1.7


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("qwen3vl_8b", "Qwen3-VL-8B-Instruct"),
        ("qwen3vl_2b", "Qwen3-VL-2B-Instruct"),
        ("qwen25vl_7b", "Qwen2.5-7B-Instruct"),  # its language model
        ("qwen3_8b", "Qwen3-8B"),
        ("qwen3_8b_dspark", "Qwen3-8B"),
        ("qwen3vl_8b_dspark", "Qwen3-VL-8B-Instruct"),
        ("qwen3_32b_fp8", "Qwen3-32B-FP8"),
        ("qwen2_7b", "Qwen2.5-7B-Instruct"),  # the same shapes
        ("llama31_8b", "Meta-Llama-3.1-8B"),
    ],
)
def test_a_recipe_is_estimated_to_fit_80_gb(name, published, reference_dir):
    recipe = load_recipe(name, [f"verifier.name={reference_dir / 'verifiers' / 'configs' / published}"])
    config = read_config(recipe.verifier)
    assert 10e9 < sum(estimate_memory(recipe, config, derive_spec(config, recipe.head)).values()) < 76e9


@pytest.mark.parametrize(
    ("name", "published", "layers", "billions_in_layers", "billions"),
    [
        ("qwen3_32b", "Qwen3-32B", 64, 31.2, 32.8),
        ("qwen3_30b_a3b", "Qwen3-30B-A3B", 48, 29.9, 30.5),
        ("qwen3vl_30b_a3b", "Qwen3-VL-30B-A3B-Instruct", 48, 29.9, 31.1),
    ],
)
def test_a_large_recipe_is_estimated_to_fit_80_gb_only_when_sharded(
    name, published, layers, billions_in_layers, billions, reference_dir, capsys
):
    """The numbers of parameters are the published ones, and each takes two bytes."""
    verifier = reference_dir / "verifiers" / "configs" / published
    long_requests = ["train.pack_tokens=16000", "train.ttt_steps=3"]
    main(["train", "--dry-run", f"recipe={name}", f"verifier.name={verifier}", *long_requests])
    patterns = r"([\d.]+) GB on each GPU", r"verifier ([\d.]+),", r"([\d.]+) GB on each of 4 GPUs"
    printed = capsys.readouterr().out
    whole, weights, sharded = (float(re.search(pattern, printed)[1]) for pattern in patterns)
    assert weights == pytest.approx(2 * billions, abs=0.2)
    # One of four ranks is spared three quarters of the layers, but has three whole layers in flight.
    assert whole - sharded == pytest.approx(2 * billions_in_layers * (3 / 4 - 3 / layers), abs=0.2)
    assert sharded < USABLE_MEMORY * 80 * 2**30 / 1e9 < whole
