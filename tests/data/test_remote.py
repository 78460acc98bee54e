"""Images and videos at URLs. Every server here is the test's own, on loopback."""

import json
import threading

import pytest

from draftsmith import UserError, check, regenerate, train
from draftsmith.cli import main
from draftsmith.data.media import locations
from tests.regeneration.chat_server import ChatServer
from tests.support.media import MediaServer, write_video
from tests.support.rows import chat, picture, random_rows, read_rows, small_recipe, small_settings, write_rows

ALLOWED = "data.allowed_media_domains=127.0.0.1"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def png(tmp_path):
    picture().save(tmp_path / "a.png")
    return (tmp_path / "a.png").read_bytes()


def asking(url, kind="image", text="What?"):
    return chat([{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, {"type": "text", "text": text}], "That.")


def test_nothing_is_fetched_from_a_host_that_is_not_listed(png, split_of, tmp_path):
    with MediaServer({"/a.png": png}) as server:
        path = write_rows(tmp_path / "rows.jsonl", [asking(f"{server.url}/a.png?key=secret")])
        for words in ([], ["data.allowed_media_domains=[localhost]"]):
            with pytest.raises(UserError, match=r"data\.allowed_media_domains: .*a\.png; add 127\.0\.0\.1") as refusal:
                split_of(path, *words, family="qwen3_vl")
            assert "secret" not in str(refusal.value)
    assert not server.asked


def test_a_redirect_is_followed_only_to_a_listed_host(png, split_of, tmp_path):
    with MediaServer({"/a.png": png, "/near": "/a.png", "/loop": "/loop"}) as server, MediaServer({}) as other:
        server.files["/far"] = f"http://localhost:{other.server_port}/a.png"
        urls = [f"{server.url}/{name}" for name in ("near", "far", "loop")]
        urls.append(f"http://127.0.0.1@localhost:{other.server_port}/a.png")
        path = write_rows(tmp_path / "rows.jsonl", map(asking, urls))
        (report,) = split_of(path, ALLOWED, "data.max_bad_share=1", family="qwen3_vl").corpus.reports
    far, loop = report.examples["a failed download"]
    assert (report.kept, other.asked) == (1, {})
    assert "data.allowed_media_domains: it redirects to http://localhost" in far
    assert "redirects more than 5 times" in loop


def test_each_file_is_fetched_once_and_in_parallel_and_then_no_network_is_needed(
    png, verifier_folder, samples_of, tmp_path
):
    video, together = write_video(tmp_path / "a.mp4").read_bytes(), threading.Barrier(3, timeout=20)
    with MediaServer({"/a.png": png, "/a.mp4": video}, together.wait) as server:
        rows = [asking(f"{server.url}/a.png", text=f"{n}?") for n in range(3)] + [
            asking(f"{server.url}/a.mp4", "video")
        ]
        path = write_rows(tmp_path / "rows.jsonl", [*rows, asking(f"{server.url}/gone.png"), *random_rows(20)])
        remote = samples_of(path, ALLOWED, family="qwen3_vl")
    assert server.asked == {"/a.png": 1, "/a.mp4": 1, "/gone.png": 1}

    (tmp_path / "local.jsonl").write_text(path.read_text().replace(f"{server.url}/", ""))
    assert remote == samples_of(tmp_path / "local.jsonl", family="qwen3_vl")
    result = train(small_recipe(verifier_folder("qwen3_vl"), path, ALLOWED, "train.epochs=1", "data.workers=1"))
    prompts = write_rows(tmp_path / "prompts.jsonl", rows[2:])
    assert check(result.head, prompts=prompts, max_tokens=4, allowed_media_domains=["127.0.0.1"]).counters.drafts
    with pytest.raises(UserError, match="not in --allowed-media-domains"):
        check(result.head, prompts=prompts)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("large", "over the limit"),
        ("large-unsized", "over the limit"),
        ("slow", "longer than the limit of 0.2 seconds"),
        ("half", "without sending complete message body"),
        ("private", "replied 403 Forbidden"),
    ],
)
def test_a_download_that_fails_drops_its_row_and_leaves_nothing(name, problem, png, split_of, tmp_path, monkeypatch):
    monkeypatch.setitem(locations.MAX_BYTES, "image", 50_000)
    monkeypatch.setitem(locations.MAX_SECONDS, "image", 0.2 if name == "slow" else 30)
    given = 403 if name == "private" else bytes(99_000) if "large" in name else png
    with MediaServer({f"/{name}": given}) as server, pytest.raises(UserError, match=f"a failed download.*{problem}"):
        split_of(write_rows(tmp_path / "rows.jsonl", [asking(f"{server.url}/{name}")]), ALLOWED, family="qwen3_vl")
    assert not list((tmp_path / "cache").glob("media/*/*"))


def test_a_failure_is_tried_again_by_prepare_or_if_it_has_stopped_the_run(
    png, split_of, verifier_folder, tmp_path, capsys
):
    def kept(*words):
        return split_of(path, ALLOWED, *words, family="qwen3_vl").corpus.reports[0].kept

    with MediaServer({"/a": 503, "/b": 503}) as server:
        path = write_rows(tmp_path / "rows.jsonl", [asking(f"{server.url}/{name}") for name in "ab"] + random_rows(20))
        with pytest.raises(UserError, match="try the downloads again"):
            kept()
        server.files["/a"] = png
        assert kept() == 21
        server.files["/b"] = png
        assert kept() == 21  # a run that has begun must find the same rows
        main(["prepare", *small_settings(verifier_folder("qwen3_vl"), path, "run"), ALLOWED, "--json"])
    assert json.loads(capsys.readouterr().out)["kept"] == 22
    assert server.asked == {"/a": 2, "/b": 3}


def test_regenerate_sends_the_fetched_file_and_keeps_the_url(png, verifier_folder, tmp_path):
    with MediaServer({"/a.png": png}) as media, ChatServer() as server:
        path = write_rows(tmp_path / "rows.jsonl", [row := asking(f"{media.url}/a.png")])
        regenerate(small_recipe(verifier_folder("qwen3_vl"), path, ALLOWED), tmp_path / "out.jsonl", urls=[server.url])
    assert server.bodies[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert read_rows(tmp_path / "out.jsonl")[0]["messages"][0] == row["messages"][0]
