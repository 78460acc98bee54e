import inspect
import re
import shlex
import shutil
import sys

import datasets
import pytest

import draftsmith
from docs import settings as settings_page
from draftsmith import load_recipe
from draftsmith.cli.commands import sweep
from draftsmith.cli.parser import parse
from draftsmith.files import BUNDLED_RECIPES
from draftsmith.recipe.grid import expand, split_words
from draftsmith.recipe.loading import read_settings
from draftsmith.recipe.schema import SourceSettings, VideoSampling, setting_names
from tests.engine.test_counters import ONLY_IN_BFLOAT16, SMALL_VERIFIERS, WITH_THE_RECIPE
from tests.support.architectures import ARCHITECTURES, REFUSED
from tests.support.foreign import classic_head, edit_tensors, save_as
from tests.support.hub import running_hub
from tests.support.manual import PAGES, Shell, blocks, commands, own_words, without_example
from tests.support.processes import ROOT
from tests.support.rows import chat, picture, random_rows, save_as_configs, write_rows
from tests.support.verifiers import FAMILIES, ID, VISION_FAMILIES

# These install, serve for ever, or need a cluster. Other tests run what they stand for.
NOT_RUN = re.compile(r"(make|source|pip|\S*vllm|(\S+ )?sbatch) |.* --num_machines ")
TO_RUN = [page for page in PAGES if commands(page.read_text()) or blocks(page.read_text(), "python")]


def test_the_settings_page_lists_every_recipe_and_setting_and_no_other():
    listed = re.findall(r"^\| `([\w.]+)` \|", settings_page.PAGE.read_text(), re.M)
    options = [*SourceSettings.model_fields, *VideoSampling.model_fields]
    assert sorted(listed) == sorted([*setting_names(), *options, *BUNDLED_RECIPES])


def test_the_settings_page_is_what_the_schema_gives():
    assert settings_page.PAGE.read_text() == settings_page.current_page(), "Run `make docs`."


def test_the_table_of_families_says_what_the_tests_prove():
    text = (ROOT / "docs" / "verifiers.md").read_text()
    rows = re.findall(r"^\|[^|]+\| `(\w+)` \| (yes|no) \| (\w+)", text, re.M)
    on_v2 = {case.values[0] for case in SMALL_VERIFIERS if case.values[1]}
    in_vllm = dict.fromkeys(on_v2 | {case.values[0] for case in WITH_THE_RECIPE}, "equal")
    in_vllm |= dict.fromkeys(ONLY_IN_BFLOAT16, "close")
    proven = [(name, "yes" if name in VISION_FAMILIES else "no", in_vllm.get(name, "not")) for name in FAMILIES]
    assert sorted(rows) == sorted(proven)
    assert f"transformers has {len(ARCHITECTURES)} of them" in text
    assert sorted(re.findall(r"`(\w+For[A-Z]\w+)`", text)) == sorted(REFUSED)


def test_the_python_page_has_every_public_name_with_its_arguments():
    text = (ROOT / "docs" / "python.md").read_text()
    assert sorted(re.findall(r"^\| `(\w+)\(", text, re.M)) == sorted(filter(str.islower, draftsmith.__all__))
    for name, listed in re.findall(r"^\| `(\w+)\((.*?)\)`", text, re.M):
        real = inspect.signature(getattr(draftsmith, name)).parameters.values()
        positional = [parameter.name for parameter in real if parameter.kind != parameter.KEYWORD_ONLY]
        assert re.findall(r"(?:^|, )(\w+)", listed) == positional


def test_the_readme_leads_to_every_page_and_no_link_is_broken():
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.is_file(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ["", *anchors], f"{page.name} links to {target}#{anchor}"


def test_installing_an_extra_leaves_the_clone_editable():
    """Without -e, pip puts a copy in its place, and `draftsmith` no longer sees the clone's recipes or updates."""
    flags = [flag for page in PAGES for flag in re.findall(r"pip install (.*?)'?\.\[", page.read_text())]
    assert set(flags) == {"-e "}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_only_real_flags_settings_and_files(page, tmp_path, monkeypatch):
    text = page.read_text()
    monkeypatch.chdir(tmp_path)
    Shell(tmp_path).save_recipes(text)
    for arguments in map(parse, filter(None, map(own_words, commands(text)))):
        if words := getattr(arguments, "words", None):
            name = next((word[7:] for word in words if word.startswith("recipe=")), "default")
            settings = [word for word in words if not word.startswith("recipe=")]
            if arguments.run is sweep:
                settings, grid = split_words(settings)
                assert len(expand(read_settings(name, settings), grid)[1]) > 1
            else:
                load_recipe(name, settings)
    named = re.findall(r"`((?:verifier|data|engine|head|train|validation|tracking|push|export)\.\w+)", text)
    assert set(named) <= {*setting_names(), "train.jsonl"}
    for file in re.findall(r"`((?:draftsmith|tests|train|benchmarks)/[\w/.]+)`", text):
        assert (ROOT / file).exists()


@pytest.fixture
def shell(verifier_folder, tmp_path, monkeypatch):
    """Small stand-ins for all that the pages name. tests/engine runs the worked examples on real vLLM."""
    shell, rows = Shell(tmp_path), random_rows(12)
    (tmp_path / "train").symlink_to(ROOT / "train")
    for name in ("my_conversations", "my_rows", "logs", "more_logs"):
        write_rows(tmp_path / f"{name}.jsonl", rows)
    for name in ("prompts", "my_prompts"):
        write_rows(tmp_path / f"{name}.jsonl", [chat(f"{number} red") for number in range(4)])
    for folder, numbers in {"scans": range(12), "new_scans": range(12, 14)}.items():
        (tmp_path / folder).mkdir()
        for number in numbers:
            picture(seed=number).save(tmp_path / folder / f"page{number}.png")
    table = datasets.Dataset.from_list([{"messages": row["messages"]} for row in rows])
    datasets.DatasetDict({"train": table}).save_to_disk(tmp_path / "mlabonne" / "open-perfectblend")
    save_as_configs(table, tmp_path / "HuggingFaceM4" / "FineVision", load_recipe("qwen3vl_8b").data.train)

    qwen3 = verifier_folder("qwen3")
    talkative = shutil.copytree(qwen3, tmp_path / "talkative")  # a random verifier often ends its turn at once
    edit_tensors(talkative, lambda tensors: tensors["lm_head.weight"][ID["<|im_end|>"]].zero_())
    with running_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        for name in ("Qwen/Qwen3-8B", "OWNER/MODEL"):
            hub.publish(name, qwen3)
        hub.publish("HuggingFaceTB/SmolLM2-135M-Instruct", talkative)
        hub.publish("Qwen/Qwen3-VL-8B-Instruct", verifier_folder("qwen3_vl"))
        hub.publish("OWNER/SOME-EAGLE3-HEAD", save_as("specforge", classic_head(), tmp_path, qwen3))
        shell.use_hub(hub)
        yield shell


@pytest.mark.slow
@pytest.mark.parametrize("page", TO_RUN, ids=lambda page: page.stem)
def test_a_pages_commands_run(page, shell):
    text = without_example(page)
    if page.stem != "your-traffic":  # there transformers answers
        stand_in = shlex.join([sys.executable, str(ROOT / "tests" / "evaluation" / "stand_in.py")])
        shell.install("vllm", f'exec {stand_in} --trace trace "$@"')
    for command in commands(text):
        if NOT_RUN.match(shlex.join(command)):
            continue
        if "runs/qwen3_8b" in command and not (shell.folder / "runs" / "qwen3_8b").exists():
            shell.run(["draftsmith", "train", "recipe=qwen3_8b"])
        if "--report" in command and not (shell.folder / "report").exists():
            shell.run(["draftsmith", "evaluate", command[2], "--out", "report"])
        shell.run(["2" if word == "8" else word for word in command])  # ranks
    for program in blocks(text, "python"):
        shell.run(["hf", "auth", "login"])
        # The head of a tiny random verifier is never worth serving.
        shell.run([sys.executable, "-c", re.sub(r"(draftsmith\.push\(.*)\)", r"\1, force=True)", program)])
