import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftsmith import UserError, check, export, load_head, train
from draftsmith.cli import main
from tests.support import heads
from tests.support.foreign import TOOLS, classic_head, edit_config, edit_tensors, save_as, save_with_speculators
from tests.support.rows import random_rows, small_recipe, write_rows
from tests.support.verifiers import build_model

AUX = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def verifier(verifier_folder):
    return str(verifier_folder("qwen3"))


@pytest.fixture
def head(verifier_folder, tmp_path):
    return save_as("specforge", classic_head(), tmp_path, verifier_folder("qwen3"))


def found(head, verifier, **options):
    return [(finding.level, finding.topic) for finding in check(head, str(verifier), **options).findings]


@pytest.mark.parametrize("tool", [*TOOLS, "speculators", "ours", "ours, plain"])
def test_a_good_head_from_each_tool_passes(tool, verifier_folder, tmp_path):
    verifier = verifier_folder("qwen3")
    if tool in TOOLS:
        head = save_as(tool, classic_head(), tmp_path, verifier)
    elif tool == "speculators":
        head = save_with_speculators(classic_head(), tmp_path, verifier)
    else:
        head = heads.export(classic_head(), tmp_path, verifier, form="plain" if "plain" in tool else "speculators")
    assert found(head, verifier) == []


@pytest.mark.parametrize(
    ("fields", "level", "topic"),
    [
        ({"rope_theta": None}, "error", "RoPE"),
        ({"rope_theta": 10000.0}, "warning", "RoPE"),
        ({"max_position_embeddings": 1024}, "warning", "position limit"),
        ({"eagle_config": {AUX: [1, 3, 4]}}, "warning", "aux layers"),  # the default, as SGLang counts
        ({"eagle_config": {AUX: [0, 3, 6]}}, "error", "aux layers"),
        ({AUX: [1, 4, 7], "eagle_config": {AUX: [1, 4, 7]}}, "warning", "aux layers"),
        ({AUX: [1, 4, 9]}, "error", "aux layers"),
        ({AUX: [4, 1, 7]}, "error", "aux layers"),
        ({"architectures": ["Qwen2ForCausalLMEagle3"]}, "error", "architecture"),
        ({"norm_output": True}, "warning", "norm_output"),
        ({"fc_norm": True}, "error", "tensors"),
        ({"num_hidden_layers": 2}, "warning", "config"),
        ({"partial_rotary_factor": 0.5}, "warning", "config"),
        ({"rope_scaling": {"rope_type": "default", "mrope_section": [6, 5, 5]}}, "warning", "RoPE"),
    ],
)
def test_a_fault_in_the_config(fields, level, topic, head, verifier):
    def change(config):
        config.update(fields)
        for key in [key for key in fields if fields[key] is None]:
            del config[key]

    assert found(edit_config(head, change), verifier) == [(level, topic)]


def test_a_theta_that_transformers_would_erase(verifier, tmp_path):
    def erase(config):
        del config["transformer_layer_config"]["rope_theta"]
        config["transformer_layer_config"]["rope_scaling"] = {"rope_type": "default"}

    head = edit_config(heads.export(classic_head(), tmp_path, verifier), erase)
    (finding,) = check(head).findings
    assert "vLLM will use theta 10000.0 and not 500.0" in finding.text


def test_a_2048_position_limit(head, verifier, tmp_path):
    longer = edit_config(
        shutil.copytree(verifier, tmp_path / "long"), lambda c: c.update(max_position_embeddings=40960)
    )
    (finding,) = check(head, str(longer)).findings
    assert str(finding).startswith("warning: position limit: It is 2,048 and the verifier's 40,960")
    assert export(head, tmp_path / "out", verifier=longer).mended == ["position limit"]

    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert ("error", "position limit") in found(edit_config(head, lambda c: c.update(rope_scaling=yarn)), longer)


@pytest.mark.parametrize(
    ("change", "level", "words"),
    [
        (lambda t: t.update(d2t=t["t2d"].nonzero()[:, 0].clone()), "error", "d2t holds token ids"),
        (lambda t: t.update(t2d=t["t2d"].roll(1)), "error", "disagree"),
        (lambda t: t.pop("d2t"), "error", "lacks d2t"),
        (lambda t: t.pop("t2d"), "warning", "lacks t2d"),
        (lambda t: t.pop("midlayer.hidden_norm.weight"), "error", "lacks layers.0.hidden_norm.weight"),
        (lambda t: t.update(extra=torch.zeros(1)), "error", "no place for extra"),
        (lambda t: t.update({"fc.weight": torch.zeros(64, 128)}), "error", "fc.weight is [64, 128]"),
    ],
)
def test_a_fault_in_the_tensors(change, level, words, head, verifier):
    (finding,) = check(edit_tensors(head, change), verifier).findings
    assert finding.level == level
    assert words in finding.text


def test_a_head_that_we_cannot_run_still_has_its_tensors_checked(head, verifier):
    edit_config(head, lambda config: config.update(attention_bias=True))
    edit_tensors(head, lambda tensors: tensors.update({"midlayer.self_attn.q_proj.bias": tensors.pop("norm.weight")}))
    assert found(head, verifier) == [("error", "tensors"), ("warning", "config")]


def test_a_layer_type_that_vllm_has_no_drafter_for(verifier, tmp_path):
    head = heads.export(classic_head(), tmp_path, verifier)
    edit_config(head, lambda config: config["transformer_layer_config"].update(model_type="qwen2"))
    assert found(head, verifier) == [("error", "architecture")]


def test_a_llama_head_on_a_qwen2_verifier(verifier_folder, tmp_path):
    """The small ones have the same shapes, so only the head's record of its verifier tells."""
    ours = heads.export(classic_head("llama"), tmp_path / "ours", verifier_folder("llama"))
    head = export(ours, tmp_path / "head").folder
    assert ("error", "verifier") in found(head, verifier_folder("qwen2"))


@pytest.mark.parametrize("command", [["check"], ["export", "--out", "out"], ["evaluate", "--out", "out"]])
def test_a_head_whose_verifier_stayed_on_another_machine(command, verifier, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    there = shutil.copytree(verifier, tmp_path / "there")
    head = heads.export(classic_head(), tmp_path, there)
    shutil.rmtree(there)
    for more in ([], ["--verifier", "./mistyped"]):
        with pytest.raises(SystemExit):
            main([*command, str(head), *more])
        message = capsys.readouterr().err
        assert "There is no model folder" in message
        assert ("--verifier gives another" in message) == (not more)


def test_a_verifier_of_another_size(head, verifier, tmp_path):
    other = edit_config(
        shutil.copytree(verifier, tmp_path / "other"), lambda c: c.update(hidden_size=128, vocab_size=400)
    )
    assert found(head, other) == [("error", "hidden size"), ("error", "vocabulary")]


def test_other_kv_heads_than_the_qwen3_verifier(verifier, tmp_path):
    head = heads.export(classic_head("qwen2"), tmp_path, verifier)
    assert check(head).ok
    assert "KV shape: It is 1 x 32 and the verifier's 2 x 32" in str(check(head).findings[0])


def test_tensor_parallel_sizes(head, verifier):
    assert found(head, verifier, tensor_parallel_size=4) == []
    (finding,) = check(head, verifier, tensor_parallel_size=3).findings
    assert finding.text.endswith("by 3. Use one of 1, 2, 4.")


def test_a_verifier_that_vllm_cannot_serve(head, verifier_folder):
    assert found(head, verifier_folder("gemma2")) == [("error", "engine")]


def test_another_fine_tune_gets_a_warning_and_the_same_weights_saved_again_do_not(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(5))
    head = train(small_recipe(verifier_folder("qwen3_vl"), data, "train.max_steps=1")).head
    model = build_model("qwen3_vl").bfloat16()
    model.save_pretrained(tmp_path / "again", max_shard_size="200KB")
    model.get_decoder().layers[-1].self_attn.v_proj.weight.data *= 1.05
    model.save_pretrained(tmp_path / "tuned")
    model.config.save_pretrained(tmp_path / "config only")

    assert check(head).findings == check(head, str(tmp_path / "again")).findings == []
    assert "another fine-tune" in str(*check(head, str(tmp_path / "tuned")).findings)
    assert "could not be read" in str(*check(head, str(tmp_path / "config only")).findings)


@pytest.mark.parametrize("flag", ["fc_norm", "norm_before_fc"])
def test_for_a_rotated_verifier_an_export_folds_the_gains_so_that_fc_can_be_rotated(flag, verifier, tmp_path):
    """vllm-ascend multiplies each third of `fc` by the rotation of the verifier's states."""
    rotated = shutil.copytree(verifier, tmp_path / "rotated")
    description = {"optional": {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}}
    (rotated / "quant_model_description.json").write_text(json.dumps(description))
    original = heads.random_head(replace(classic_head().spec, **{flag: True}))
    folder = heads.export(original, tmp_path, verifier)
    assert found(folder, verifier) == []
    assert found(folder, rotated) == [("error", "gains before fc")]

    exported = export(folder, tmp_path / "out", verifier=rotated)
    assert (exported.mended, exported.findings) == (["gains before fc"], [])
    width = original.spec.hidden_size
    rotation, aux = torch.block_diag(*[torch.linalg.qr(torch.randn(width, width)).Q] * 3), torch.randn(5, 3 * width)
    for source, is_right in ((exported.folder, True), (folder, False)):
        head = load_head(source)
        head.fc.weight.data = head.fc.weight.data @ rotation
        assert torch.allclose(head.fuse(aux @ rotation)[1], original.fuse(aux)[1], atol=1e-4) == is_right


def test_training_leaves_a_head_whose_gains_before_fc_are_folded(verifier, tmp_path):
    head = train(small_recipe(verifier, write_rows(tmp_path / "rows.jsonl", random_rows(8)))).head
    served, trained = load_head(head), load_head(max((head.parent / "checkpoints").glob("step-*")))
    assert all((norm.weight == 1).all() for norm in served.fc_norm)
    assert all((norm.weight != 1).any() for norm in trained.fc_norm)
    aux = torch.randn(5, served.fc.in_features)
    assert torch.equal(served.fuse(aux)[1], trained.fuse(aux)[1])


def test_what_is_not_an_eagle3_head_is_named(verifier, tmp_path):
    with pytest.raises(UserError, match="is not an Eagle3 head"):
        check(verifier, verifier)
    with pytest.raises(UserError, match="no such folder"):
        check(tmp_path / "absent", verifier)


def test_the_command_exits_with_1_on_an_error(head, verifier, capsys):
    main(["check", str(head), "--verifier", verifier])
    assert "No fault was found" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(head), "--verifier", verifier, "--tensor-parallel-size", "3", "--json"])
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["ok"], verdict["findings"][0]["topic"]) == (False, "tensor parallelism")


def test_aux_layer_0_needs_the_release_that_no_longer_overwrites_it(verifier, tmp_path):
    head = heads.export(classic_head(aux_layers=[0, 3, 5]), tmp_path, verifier)
    assert found(head, verifier) == []
    assert export(head, tmp_path / "out").oldest_vllm == "0.35.0"


def fields_of(value):
    """Each as its owner and its key."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from fields_of(inner)


@pytest.fixture(scope="module", params=["speculators", "plain"])
def sound(request, verifier_folder, tmp_path_factory):
    head = heads.export(classic_head(), tmp_path_factory.mktemp("sound"), verifier_folder("qwen3"), form=request.param)
    return head, (head / "config.json").read_text()


@given(choices=st.data(), junk=st.sampled_from([None, True, -1, 0, 2.5, "1,2", [], ["a"], {}, {"a": 1}]))
def test_a_field_of_any_type_gets_a_verdict_or_a_message(choices, junk, sound, verifier):
    head, config = sound[0], json.loads(sound[1])
    owner, key = choices.draw(st.sampled_from(list(fields_of(config))))
    owner[key] = junk
    (head / "config.json").write_text(json.dumps(config))
    try:
        said = [finding.text for finding in check(head, verifier).findings]
    except UserError as refusal:
        said = [str(refusal)]
    assert all(0 < len(text.splitlines()) <= 2 for text in said)


def test_a_field_of_another_type_is_named(head, verifier):
    with pytest.raises(UserError, match=f"{AUX}: Input should be a valid list"):
        check(edit_config(head, lambda config: config.update({AUX: "1,2,3"})), verifier)


def test_a_head_that_only_vllm_can_run_keeps_its_verdict_with_prompts(head, verifier, tmp_path):
    edit_config(head, lambda config: config.update(hidden_act="gelu"))
    verdict = check(head, verifier, prompts=write_rows(tmp_path / "prompts.jsonl", random_rows(1)))
    assert (verdict.ok, verdict.counters, [finding.topic for finding in verdict.findings]) == (True, None, ["config"])


def test_any_kv_shape_suits_a_latent_attention_verifier(head, verifier_folder):
    assert found(head, verifier_folder("deepseek_v3")) == []


def test_nested_aux_layers_that_reach_the_last_id_are_counted_as_vllm_counts(head, verifier, tmp_path):
    edit_config(head, lambda config: config.update(eagle_config={AUX: [3, 6, 8]}))
    exported = export(head, tmp_path / "out", verifier=verifier)
    assert (load_head(exported.folder).spec.aux_layers, exported.mended) == ((3, 6, 8), ["aux layers"])


def without_aux_states(head):
    edit_config(head, lambda config: config.update(eagle_config={"use_aux_hidden_state": False}))
    edit_tensors(head, lambda tensors: tensors.pop("fc.weight"))


def with_latent_attention(head):
    edit_config(head, lambda config: config.update(architectures=["Eagle3DeepseekV2ForCausalLM"], model_type="kimi_k2"))
    edit_tensors(head, lambda tensors: tensors.pop("midlayer.self_attn.q_proj.weight"))


def with_an_unpadded_vocabulary(head):
    edit_config(head, lambda config: config.update(vocab_size=319))
    edit_tensors(head, lambda tensors: tensors.update(t2d=torch.arange(319) < 100, d2t=torch.zeros(100).long()))


@pytest.mark.parametrize("change", [without_aux_states, with_latent_attention, with_an_unpadded_vocabulary])
def test_a_head_that_vllm_serves_and_we_cannot_convert_is_not_called_broken(change, head, verifier, tmp_path):
    change(head)
    (finding,) = check(head, verifier).findings
    assert finding.level == "warning" and "draftsmith cannot" in finding.text
    with pytest.raises(UserError, match="draftsmith cannot"):
        export(head, tmp_path / "out", verifier=verifier)


def test_a_tensor_that_vllm_skips(head, verifier):
    assert found(edit_tensors(head, lambda t: t.update(mask_hidden=torch.zeros(1))), verifier) == [
        ("warning", "tensors")
    ]


def test_a_head_for_a_language_model_suits_the_same_model_with_its_vision_tower(verifier_folder, tmp_path):
    verifier = verifier_folder("gemma4_vl")
    head = heads.export(classic_head("gemma4_vl"), tmp_path, verifier)
    edit_config(
        head, lambda config: config["speculators_config"]["verifier"].update(architectures=["Gemma4ForCausalLM"])
    )
    assert found(head, verifier) == []
