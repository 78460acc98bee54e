"""`verifier.states=vllm`, against a stand-in that can fail."""

import os
import shlex
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch
from transformers import AutoConfig

from draftsmith import UserError, load_recipe, train
from draftsmith.cli import main
from draftsmith.engine import pool
from draftsmith.engine.support import default_aux_layers
from draftsmith.training.faults import Watchdog
from draftsmith.verifier.served import REQUESTS_AT_ONCE
from tests.support.foreign import edit_tensors
from tests.support.hub import running_hub
from tests.support.jobs import fork, steps_logged
from tests.support.manual import Shell
from tests.support.processes import ROOT
from tests.support.rows import ANY_FAMILY, chat, random_rows, read_metrics, small_settings, write_rows
from tests.support.state_server import StateServer

SHORT = ["train.epochs=1", "validation.temperature=0", "train.tokens_per_update=512"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def settings(verifier_folder, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("served") / "rows.jsonl", random_rows(48))
    return [*small_settings(verifier_folder("qwen3"), data, data.parent / "run"), *SHORT]


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


@pytest.fixture(scope="module")
def wanted(settings):
    return pytest.approx(losses(train(load_recipe("smollm2_135m", settings)).head.parent), abs=1e-5)


@pytest.fixture
def serve(verifier_folder, tmp_path):
    def start(behave=lambda body: None, verifier=None, layers=None, port=0):
        count = AutoConfig.from_pretrained(verifier := verifier or verifier_folder("qwen3")).num_hidden_layers
        return StateServer(verifier, layers or [*default_aux_layers(count), count], tmp_path / "shared", behave, port)

    return start


@pytest.fixture
def words(settings, tmp_path):
    def on(*servers):
        urls = [f"engine.urls={','.join(server.url for server in servers)}"] * bool(servers)
        return [*settings, "verifier.states=vllm", *urls, f"output_dir={tmp_path}/run"]

    return on


def run(words, *more):
    return losses(train(load_recipe("smollm2_135m", [*words, *more])).head.parent)


def test_two_servers_share_the_requests_and_few_files_exist_at_a_time(serve, words, wanted):
    with serve() as one, serve() as two:
        assert run(words(one, two)) == wanted
    assert min(len(one.bodies), len(two.bodies)) > 5
    assert max(one.most_files, two.most_files) <= REQUESTS_AT_ONCE
    assert not list(one.folder.iterdir())


def test_requests_run_ahead_of_the_trainer(serve, words, monkeypatch):
    inspect, asked = Watchdog.inspect, []

    def noted(self, *arguments):
        time.sleep(0.3)  # until the requests that are under way have arrived
        asked.append(len(server.bodies))
        return inspect(self, *arguments)

    monkeypatch.setattr(Watchdog, "inspect", noted)
    with serve() as server:
        run(words(server), "train.tokens_per_update=256", "train.max_steps=5")
    assert asked[0] < asked[-2] == asked[-1]


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_a_verifier_that_scales_its_embeddings_or_logits(family, serve, words, verifier_folder, tmp_path):
    name = f"verifier.name={verifier_folder(family)}"
    with serve(verifier=verifier_folder(family)) as server:
        served = run(words(server), name, ANY_FAMILY, "train.max_steps=2")
    hooks = [name, ANY_FAMILY, "train.max_steps=2", "verifier.states=hooks", f"output_dir={tmp_path}/hooks"]
    assert served == pytest.approx(run(words(), *hooks), abs=1e-5)


def test_a_block_head_trains_on_a_servers_states(serve, words, tmp_path):
    block = "head.kind=dspark", "head.layers=1", "head.aux_layers=[2,4,5]", "train.max_steps=2"
    with serve() as server:
        served = run(words(server), *block)
    assert served == pytest.approx(
        run(words(), *block, "verifier.states=hooks", f"output_dir={tmp_path}/hooks"), abs=1e-5
    )


def test_of_a_hub_verifier_no_layer_is_downloaded(serve, words, wanted, verifier_folder, tmp_path, monkeypatch):
    with running_hub(monkeypatch, tmp_path / "hub-cache") as hub, serve() as server:
        hub.publish("owner/large", verifier_folder("qwen3"))
        assert run(words(server), "verifier.name=owner/large") == wanted
    assert [file.name for file in (tmp_path / "hub-cache").rglob("*.json")]
    assert not list((tmp_path / "hub-cache").rglob("*.safetensors"))


def test_a_busy_or_restarted_server_costs_nothing(serve, words, wanted):
    def restart():
        first.__exit__()
        time.sleep(0.3)
        later.append(serve(lambda body: 503 if len(later[0].bodies) % 7 == 0 else None, port=first.server_port))

    def behave(body):
        if len(first.bodies) >= 20:
            if once.acquire(blocking=False):
                threading.Thread(target=restart).start()
            return 500
        return None

    later, once, first = [], threading.Lock(), serve(behave)
    assert run(words(first)) == wanted
    with later[0]:
        assert later[0].bodies


def dying(serve, requests):
    def behave(body):
        if len(server.bodies) >= requests and once.acquire(blocking=False):
            server.__exit__()
        return 500 if len(server.bodies) >= requests else None

    once, server = threading.Lock(), serve(behave)
    return server


def test_one_dead_server_among_several_is_left_out(serve, words, wanted, capsys):
    with serve() as dead:
        pass
    with serve() as server:
        assert run(words(server), f"engine.urls={dead.url},{server.url}", "engine.retry_seconds=0.2") == wanted
    assert f"Warning: {dead.url.removesuffix('/v1')} does not answer" in capsys.readouterr().out


def test_a_dead_server_stops_the_run_with_a_checkpoint(serve, words, wanted, tmp_path, capsys):
    with pytest.raises(UserError, match=r"no longer answers(.|\n)*stopped at step [1-9]"):
        run(words(dying(serve, 40)), "engine.retry_seconds=0.2")
    step = steps_logged(tmp_path / "run")
    with serve() as server:
        assert run(words(server)) == wanted
    assert f"step-{step:06}" in capsys.readouterr().out


@pytest.mark.long
def test_two_ranks_stop_together_when_their_server_dies_and_go_on(serve, words, wanted, tmp_path):
    job = fork([*words(dying(serve, 45)), "engine.retry_seconds=0.2"], tmp_path / "run", ranks=2)
    assert job.wait() == [2, 2]
    with serve() as server:
        assert "Resuming from" in fork(words(server), tmp_path / "run", ranks=2).succeed()
    assert losses(tmp_path / "run") == wanted


def test_stored_states_need_no_server(serve, words, wanted, tmp_path):
    kept = f"train.states_dir={tmp_path}/kept"
    with serve() as server:
        main(["prepare", "--states", "recipe=smollm2_135m", *words(server), kept])
    assert run(words(server), kept, "engine.retry_seconds=0") == wanted


def test_states_of_other_tokens_are_never_trained_on(serve, words):
    def other_tokens(tensors):
        return tensors | {"token_ids": tensors["token_ids"].roll(1)}

    with serve(lambda body: other_tokens if len(server.bodies) > 30 else None) as server:
        with pytest.raises(UserError, match="has the states of other tokens"):
            run(words(server))
        assert not list(server.folder.iterdir())


def test_a_server_of_another_model_is_refused(serve, words, verifier_folder, tmp_path):
    other = shutil.copytree(verifier_folder("qwen3"), tmp_path / "other")
    edit_tensors(other, lambda tensors: tensors["lm_head.weight"].copy_(torch.randn_like(tensors["lm_head.weight"])))
    with serve(verifier=other) as server, pytest.raises(UserError, match="computes other probabilities"):
        run(words(server))
    with serve(verifier=other) as server, pytest.raises(UserError, match="do not give its own logits"):
        server.models = [model | {"root": str(verifier_folder("qwen3"))} for model in server.models]
        run(words(server))


@pytest.mark.parametrize("names_its_layers", [True, False])
@pytest.mark.parametrize("layers", [[1, 2], [1, 4, 5, 8], [2, 4, 6, 8]])
def test_a_server_of_other_layers_is_refused(layers, names_its_layers, serve, words):
    with serve(layers=layers) as server, pytest.raises(UserError, match=r"layers \[2, 4, 5, 8\](.|\n)*--dry-run"):
        server.models = server.models if names_its_layers else server.models[:1]
        run(words(server))


def test_a_dry_run_prints_the_server_of_a_run_that_began_with_other_default_layers(serve, words, monkeypatch, capsys):
    with serve() as server:
        run(words(server), "train.max_steps=1")
    monkeypatch.setattr("draftsmith.verifier.config._usual_aux_layers", lambda settings, layers: (1, 2, 3))
    capsys.readouterr()
    main(["train", "--dry-run", "recipe=smollm2_135m", *words(), "train.max_steps=1"])
    for_a_new_run, for_this_run = capsys.readouterr().out.split("To resume it, start this server: vllm serve")
    assert "states-of-layers-1-2-3-8" in for_a_new_run
    assert "states-of-layers-2-4-5-8" in for_this_run


def test_a_server_under_any_name_shows_its_model_and_its_layers_by_what_it_computes(serve, words, wanted):
    with serve() as server:
        server.models = [{"id": "production", "root": "/models/current"}]
        assert run(words(server)) == wanted
    assert not list(server.folder.iterdir())


def test_a_server_that_started_before_the_weights_were_replaced_is_refused(serve, words, verifier_folder, tmp_path):
    folder = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier")
    with serve(verifier=folder) as server, pytest.raises(UserError, match="computes other probabilities"):
        server.metrics = f"process_start_time_seconds {time.time() - 1}\n"
        edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.v_proj.weight"].mul_(-8))
        run(words(server), f"verifier.name={folder}")


def test_kept_states_of_a_server_are_not_used_for_other_weights(serve, words, verifier_folder, tmp_path):
    folder = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier")
    for number in range(2):
        with serve(verifier=folder) as server:
            more = f"train.states_dir={tmp_path}/kept", f"output_dir={tmp_path}/{number}", "train.max_steps=1"
            run(words(server), f"verifier.name={folder}", *more)
        assert server.bodies
        edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][-1, -1].add_(1))


def processes_of(word):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if word in process.cmdline() else []
    return found


@pytest.mark.long
@pytest.mark.parametrize("phase", ["answering", "training"])
def test_no_server_outlives_a_killed_run_which_then_goes_on(phase, words, tmp_path):
    mark, cache = f"--mark={tmp_path}", tmp_path / "cache"
    Shell(tmp_path).install(
        "vllm", f'cd {shlex.quote(str(ROOT))}; exec {sys.executable} -m tests.support.state_server "$@"'
    )
    data = write_rows(tmp_path / "prompts.jsonl", [chat(f"q{number}") for number in range(150)])
    given = [*words(), f"data.train={data}", f"engine.vllm={tmp_path}/bin/vllm", f"engine.args={mark}"]
    (scratch := tmp_path / "scratch").mkdir()
    job = fork(given, tmp_path / "run", DRAFTSMITH_CACHE=str(cache), TMPDIR=str(scratch))
    if phase == "answering":
        assert job.until(lambda: any(file.stat().st_size for file in cache.glob("answer-store/*/*.index")))
    else:
        assert job.until(lambda: steps_logged(tmp_path / "run") > 1)
    os.kill(job.ranks[0].pid, signal.SIGSTOP)
    assert len(servers := processes_of(mark)) == 2
    os.killpg(job.ranks[0].pid, signal.SIGKILL)
    job.wait()
    deadline = time.monotonic() + 30
    while (processes_of(mark) or list(scratch.glob("draftsmith-*"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not processes_of(mark), servers
    assert not list(scratch.glob("draftsmith-*"))

    printed = fork(given, tmp_path / "run", DRAFTSMITH_CACHE=str(cache)).succeed()
    assert "kept 150 of 150 rows" in printed
    assert not processes_of(mark)


def test_a_server_for_other_nodes_needs_a_key(words, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(SystemExit):
        main(["serve-states", "recipe=smollm2_135m", *words(), f"--folder={tmp_path}"])
    assert "Give it and the trainers a key in VLLM_API_KEY" in capsys.readouterr().err
