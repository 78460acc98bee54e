"""The real huggingface_hub client against a stand-in on loopback."""

import json

import pytest
import torch
from huggingface_hub import ModelCard

from draftsmith import UserError, check, export, load_head, push, train
from draftsmith.cli import main
from draftsmith.data.chat.template import load_template
from draftsmith.formats.record import Record, Scores, write_record
from draftsmith.verifier.config import read_config
from draftsmith.verifier.identity import weights_digest
from tests.support import heads
from tests.support.foreign import classic_head, save_as
from tests.support.hub import running_hub
from tests.support.rows import random_rows, small_recipe, write_rows


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


@pytest.fixture(autouse=True)
def every_head_pays(monkeypatch):
    """The heads of a few updates here stand for good ones. tests/test_safety.py has a useless one."""
    monkeypatch.setattr(Scores, "objection", None)


@pytest.fixture(scope="module")
def trained(verifier_folder, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("private") / "customers.jsonl", random_rows(12))
    arguments = "data.chat_template_kwargs={enable_thinking: false, persona: Our secret prompt, debts: {secret: 4}}"
    result = train(small_recipe(verifier_folder("qwen3"), data, "train.max_steps=2", arguments))
    (result.head / "notes.txt").write_text("mine")
    return result


@pytest.fixture
def pushing_recipe(verifier_folder, tmp_path):
    data, settings = write_rows(tmp_path / "rows.jsonl", random_rows(6)), ["train.max_steps=1", "push.repo_id=me/head"]
    return lambda *more: small_recipe(verifier_folder("qwen3"), data, *settings, *more)


def test_one_private_commit_with_a_card_and_nothing_local(hub, trained, tmp_path_factory, capsys):
    main(["push", str(trained.head.parent), "me/head", "--base-model", "owner/base"])
    assert capsys.readouterr().out == f"Pushed to {hub.url}/me/head\n"
    files = hub.files["me/head"]
    assert (hub.commits, hub.private) == (1, {"me/head": True})
    assert set(files) == {"README.md", "config.json", "draftsmith.json", "model.safetensors"}
    for secret in (str(tmp_path_factory.getbasetemp()), "hf_write", "secret", "customers", "river"):
        assert not any(secret.encode() in content for content in files.values())

    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "owner/base"
    assert json.loads(files["config.json"])["speculators_config"]["verifier"]["name_or_path"] == "owner/base"
    line = """--disable-hybrid-kv-cache-manager --default-chat-template-kwargs '{"enable_thinking": false}'"""
    speculative = '{"model": "me/head", "method": "eagle3", "num_speculative_tokens": 3}'
    assert f"vllm serve owner/base --speculative-config '{speculative}' {line}" in card.text
    assert f"| greedy | 3 | {trained.counters.acceptance_length:.3f} |" in card.text
    assert "| a file | 12 |" in card.text
    assert "whose values are not published: persona, debts." in card.text
    torch.testing.assert_close(load_head("me/head").state_dict(), load_head(trained.head).state_dict(), atol=0, rtol=0)


def test_a_dry_run_writes_the_card_that_a_push_would_upload(hub, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = ["push", str(trained.head), "me/head", "--base-model=owner/base", "--license=apache-2.0"]
    for _ in range(2):
        main([*words, "--dry-run"])
    assert "model-card/README.md" in capsys.readouterr().out
    assert not hub.private
    main(words)
    assert (tmp_path / "model-card" / "README.md").read_bytes() == hub.files["me/head"]["README.md"]
    assert ModelCard(hub.files["me/head"]["README.md"].decode()).data.license == "apache-2.0"

    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        push(trained.head, "me/head", base_model="owner/base", dry_run=True, out=tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_licence_that_the_hub_does_not_know_is_named_as_the_cause(hub, trained):
    with pytest.raises(UserError, match=r'Invalid metadata in README.md. "license" must be one of \[apache-2.0, mit\]'):
        push(trained.head, "me/head", base_model="owner/base", license="apache2")
    assert hub.commits == 0
    push(trained.head, "me/head", base_model="owner/base", license="mit")
    assert hub.commits == 1


def test_a_head_for_a_local_verifier_needs_its_hub_id(hub, trained):
    with pytest.raises(UserError, match="--base-model=owner/name"):
        push(trained.head, "me/head")
    assert not hub.private


def test_another_trainers_relative_path_is_not_taken_for_a_hub_id(hub, tmp_path):
    head = heads.export(classic_head(), tmp_path / "head", "models/secret")
    (head / "draftsmith.json").unlink()
    with pytest.raises(UserError, match="models/secret, is not on the Hub"):
        push(head, "me/head")
    assert not hub.private


def test_a_private_head_does_not_go_into_a_public_repository(hub, trained):
    push(trained.head, "me/head", base_model="owner/base", public=True)
    with pytest.raises(UserError, match="exists and is public"):
        push(trained.head, "me/head", base_model="owner/base")
    assert (hub.commits, hub.private) == (1, {"me/head": False})


def test_a_repository_with_another_model_is_left_alone(hub, trained, pushing_recipe, verifier_folder, monkeypatch):
    hub.publish("owner/base", verifier_folder("qwen3"))
    monkeypatch.setattr("draftsmith.training.train.prepare_data", None)
    with pytest.raises(UserError, match="no Eagle3 head, and would lose it"):
        push(trained.head, "owner/base", base_model="owner/base", public=True)
    with pytest.raises(UserError, match="no Eagle3 head, and would lose it"):
        train(pushing_recipe("push.repo_id=owner/base", "push.base_model=owner/base", "push.public=true"))
    assert hub.commits == 0


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "q4/model.gguf", "pytorch_model.bin"])
def test_a_model_without_a_config_is_left_alone_too(name, hub, trained):
    hub.private["owner/mine"], hub.files["owner/mine"] = True, {name: b"weights", "README.md": b"mine"}
    with pytest.raises(UserError, match="no Eagle3 head, and would lose it"):
        push(trained.head, "owner/mine", base_model="owner/base")
    assert hub.commits == 0
    del hub.files["owner/mine"][name]
    push(trained.head, "owner/mine", base_model="owner/base")
    assert hub.commits == 1


@pytest.mark.parametrize(
    "config",
    [
        {"speculators_model_type": "dflash", "draft_vocab_size": 9, "architectures": ["DFlashDraftModel"]},
        {"speculators_model_type": "peagle", "draft_vocab_size": 9, "architectures": ["Eagle3DraftModel"]},
        {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 9, "ptd_token_id": 7},
        {"architectures": ["Qwen3ForCausalLM"], "draft_vocab_size": 9, "dflash_config": {"mask_token_id": 7}},
        {"architectures": ["MedusaModel"], "draft_vocab_size": 9},
        [],
    ],
)
def test_another_kind_of_drafter_is_left_alone(config, hub, trained):
    hub.private["owner/mine"], hub.files["owner/mine"] = True, {"config.json": json.dumps(config).encode()}
    with pytest.raises(UserError, match="no Eagle3 head, and would lose it"):
        push(trained.head, "owner/mine", base_model="owner/base")
    assert hub.commits == 0


@pytest.mark.parametrize("tool", ["eagle", "angelslim"])
def test_a_push_over_an_earlier_head_leaves_none_of_its_weights(tool, hub, trained, verifier_folder, tmp_path):
    earlier = save_as(tool, classic_head(), tmp_path, verifier_folder("qwen3"))
    (earlier / "LICENSE").write_text("mine")
    hub.publish("me/head", earlier)
    push(trained.head, "me/head", base_model="owner/base", public=True)
    assert set(hub.files["me/head"]) == {"LICENSE", "README.md", "config.json", "draftsmith.json", "model.safetensors"}


@pytest.mark.parametrize(("base_model", "revision"), [(None, "v2"), ("owner/other", None)])
def test_a_revision_is_published_only_for_the_model_that_has_it(base_model, revision, hub, tmp_path):
    head = heads.export(classic_head(), tmp_path / "head", "owner/base")
    write_record(head, Record(verifier_revision="v2"))
    push(head, "me/head", base_model=base_model)
    assert json.loads(hub.files["me/head"]["draftsmith.json"]).get("verifier_revision") == revision


@pytest.mark.parametrize(("token", "message"), [("hf_wrong", "hf auth login"), ("hf_read", "Use a write token")])
def test_a_refused_token_stops_a_push_and_a_run_before_it_trains(
    token, message, hub, trained, pushing_recipe, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setattr("draftsmith.training.train.prepare_data", None)
    hub.private["me/head"] = True
    with pytest.raises(UserError, match=message):
        push(trained.head, "me/head", base_model="owner/base")
    with pytest.raises(UserError, match=message):
        train(pushing_recipe("push.base_model=owner/base"))
    assert hub.commits == 0


@pytest.mark.parametrize("stage", ["/objects/batch", "/commit/"])
def test_a_dropped_connection_loses_nothing(stage, hub, pushing_recipe, tmp_path, monkeypatch):
    recipe, hub.drop = pushing_recipe("push.base_model=owner/base"), stage
    with pytest.raises(UserError, match="upload to me/head failed, and the head is still in"):
        train(recipe)
    assert hub.commits == 0

    hub.drop = None
    monkeypatch.setattr("draftsmith.training.train.Trainer", None)
    head = train(recipe).head
    assert hub.files["me/head"]["model.safetensors"] == (head / "model.safetensors").read_bytes()


def test_a_head_and_a_verifier_on_the_hub(hub, trained, verifier_folder, tmp_path):
    verifier = verifier_folder("qwen3")
    hub.publish("owner/base", verifier)
    assert check(trained.head, "owner/base").findings == []
    assert hub.bytes_served < (verifier / "model.safetensors").stat().st_size / 10

    for tool in ("eagle", "angelslim"):
        hub.publish(f"owner/{tool}", save_as(tool, classic_head(), tmp_path / f"{tool}-files", verifier))
        exported = export(f"owner/{tool}", tmp_path / tool, verifier="owner/base")
        speculative = json.dumps({"model": str(tmp_path / tool), "method": "eagle3", "num_speculative_tokens": 3})
        assert exported.serve_command == f"vllm serve owner/base --speculative-config '{speculative}'"
        assert load_head(exported.folder).own_embeddings is None


def test_the_card_of_a_verifier_with_code_says_how_to_serve_it(hub, pushing_recipe):
    train(pushing_recipe("push.base_model=owner/base", "verifier.trust_remote_code=true"))
    card = hub.files["me/head"]["README.md"].decode()
    (line,) = [line for line in card.splitlines() if line.startswith("vllm serve owner/base ")]
    assert "--trust-remote-code" in line.split()


def test_the_hubs_own_reason_is_quoted(hub, trained):
    with pytest.raises(UserError, match="Your storage is full") as refusal:
        push(trained.head, "me/one-too-many", base_model="owner/base")
    assert "Request ID" not in str(refusal.value)


def test_a_hub_that_cannot_be_reached_is_named_as_the_cause(hub, verifier_folder, pushing_recipe):
    hub.publish("owner/base", verifier_folder("qwen3"))
    verifier = pushing_recipe("verifier.name=owner/base").verifier
    config, hub.drop = read_config(verifier), "/"
    with pytest.raises(UserError, match="HF_HUB_OFFLINE=1"):
        load_template(verifier, config, {})
    with pytest.raises(UserError, match="HF_HUB_OFFLINE=1"):
        weights_digest(verifier)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE=1"):
        read_config(pushing_recipe("verifier.name=owner/other").verifier)
