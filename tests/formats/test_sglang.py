"""SGLang has not been run. These tests hold `check` and `export` to what its source does."""

import shlex
from dataclasses import replace

import pytest
import torch

from draftsmith import check, export
from draftsmith.cli import main
from tests.support import heads
from tests.support.foreign import classic_head, edit_config, edit_tensors, save_as


def plain(head, folder, verifier):
    source = heads.export(head, folder / "source", verifier)
    return export(source, folder / "plain", format="plain", dtype="bfloat16")


def found(head, verifier=None):
    return [(finding.level, finding.topic) for finding in check(head, verifier, engine="sglang").findings]


@pytest.mark.parametrize("flags", [(), ("fc_norm", "norm_output"), ("norm_before_fc",)])
def test_a_head_that_sglang_computes_as_vllm_does(flags, verifier_folder, tmp_path):
    head = heads.random_head(heads.with_flags(classic_head().spec, flags))
    exported = plain(head, tmp_path, verifier_folder("qwen3"))
    assert found(exported.folder) == list(exported.sglang_findings) == []
    assert found(tmp_path / "source") == [("error", "format"), ("warning", "dtype")]


@pytest.mark.parametrize(("layers", "words"), [([4], "skips fc"), ([2, 4, 8], "never captures id 8")])
def test_aux_layers_that_only_vllm_can_read(layers, words, verifier_folder, tmp_path):
    exported = plain(classic_head(aux_layers=layers), tmp_path, verifier_folder("qwen3"))
    (finding,) = check(exported.folder, engine="sglang").findings
    assert (finding.level, words in finding.text) == ("error", True)
    assert exported.sglang_findings == (finding,)
    assert check(exported.folder).findings == []


def test_each_engine_reads_the_aux_layers_from_its_own_key(verifier_folder, tmp_path):
    verifier, key = verifier_folder("qwen3"), "eagle_aux_hidden_state_layer_ids"
    head = save_as("specforge", classic_head(), tmp_path, verifier, eagle_config={key: [0, 3, 6]})
    assert check(head, verifier, engine="sglang").ok and not check(head, verifier).ok
    edit_config(head, lambda config: config.update({key: [1, 4, 7], "eagle_config": {}}))
    assert check(head, verifier).ok
    assert "SGLang will read [2, 4, 5]" in check(head, verifier, engine="sglang").findings[0].text


@pytest.mark.parametrize("flag", ["qk_norm", "norm_before_residual"])
def test_a_norm_that_sglang_lacks(flag, verifier_folder, tmp_path):
    head = heads.random_head(replace(classic_head().spec, **{flag: True}))
    assert ("error", flag) in found(heads.export(head, tmp_path, verifier_folder("qwen3")))


def test_an_embedding_table_that_sglang_would_replace(verifier_folder, tmp_path):
    verifier = verifier_folder("qwen3")
    head = export(heads.export(classic_head(), tmp_path, verifier), tmp_path / "out", format="plain", embeddings=True)
    assert found(head.folder) == [("warning", "dtype")]
    edit_tensors(head.folder, lambda tensors: tensors.update({"embed_tokens.weight": torch.ones(320, 64)}))
    assert found(head.folder) == [("warning", "dtype"), ("error", "embeddings")]


def test_a_window_and_images(verifier_folder, tmp_path):
    windowed = plain(classic_head("mistral"), tmp_path / "window", verifier_folder("mistral"))
    assert found(windowed.folder) == [("warning", "sliding window")]
    assert windowed.sglang_command.endswith("--speculative-draft-window-size 23")
    seeing = plain(classic_head("qwen3_vl"), tmp_path / "images", verifier_folder("qwen3_vl"))
    assert found(seeing.folder) == [("warning", "images")]


def test_the_commands_print_the_launch_line_and_name_the_engine(verifier_folder, tmp_path, capsys):
    verifier, out = verifier_folder("qwen3"), tmp_path / "my $head"
    source = heads.export(classic_head(), tmp_path, verifier)
    main(["export", str(source), "--format", "plain", "--out", str(out)])
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "sglang.launch_server" in line]
    assert shlex.split(line)[3:] == [
        *("--model-path", str(verifier), "--speculative-algorithm", "EAGLE3"),
        *("--speculative-draft-model-path", str(out), "--speculative-num-steps", "3"),
        *("--speculative-eagle-topk", "1", "--speculative-num-draft-tokens", "4"),
    ]
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(source), "--engine", "sglang"])
    assert "SGLang will not serve this pair well" in capsys.readouterr().out
