"""What a run leaves in `output_dir`: its recipe, its metrics, and the best head so far."""

import json
import platform
from importlib.metadata import distributions
from typing import Any

import torch
from transformers import PreTrainedConfig

from draftsmith.data.corpus import Corpus
from draftsmith.errors import UserError
from draftsmith.files import digest, read_json, user_path, write_json
from draftsmith.formats.config import Pairing
from draftsmith.formats.convert import write_head
from draftsmith.formats.folder import RECORD
from draftsmith.formats.verifier_files import fingerprint
from draftsmith.formats.vllm import oldest_vllm, verifier_reference
from draftsmith.recipe.loading import recipe_yaml
from draftsmith.recipe.schema import Recipe
from draftsmith.spec import HeadSpec, checkpoint_dtype

LIBRARIES = ("draftsmith", "torch", "transformers", "tokenizers", "accelerate", "deepspeed", "datasets")


class RunFolder:
    def __init__(self, recipe: Recipe, config: PreTrainedConfig, corpus: Corpus) -> None:
        self.recipe, self.config, self.corpus = recipe, config, corpus
        self.path = user_path(recipe.output_dir)
        self.head, self.states = self.path / "head", self.path / "captured-states"
        self.export_dtype = checkpoint_dtype(config) if recipe.export.dtype == "auto" else torch.float32
        self.identity: dict[str, Any] = {
            "settings": recipe.model_dump(mode="json", exclude={"output_dir", "push"}),
            "data": digest(corpus.contents.tolist()),
            "verifier weights": fingerprint(recipe.verifier, config),
        }
        self.best: dict[str, Any] | None = None  # the record of the head on disk

    def earlier_run(self) -> tuple[dict[str, Any] | None, bool]:
        """The record of the head that this same run has left here, if any, and whether it finished."""
        if not (self.head / "config.json").exists():
            return None, False
        earlier = read_json(self.path / "run.json") if (self.path / "run.json").exists() else {}
        if changed := [key for key, value in self.identity.items() if earlier.get(key) != value]:
            raise UserError(
                f"{self.head} holds the head of a run with other {changed[0]}.\n"
                "Pass another output_dir=, or remove that folder."
            )
        return read_json(self.head / RECORD), earlier["finished"]

    def begin(self, launch: dict[str, Any]) -> None:
        # The weights may have become readable only by being downloaded.
        self.identity["verifier weights"] = fingerprint(self.recipe.verifier, self.config)
        installed = {dist.name: dist.version for dist in distributions() if dist.name in LIBRARIES}
        versions = {"python": platform.python_version()} | installed
        write_json(self.path / "run.json", self.identity | {"launch": launch, "versions": versions, "finished": False})
        (self.path / "recipe.yaml").write_text(recipe_yaml(self.recipe), encoding="utf-8")
        (self.path / "metrics.jsonl").write_text("")

    def log(self, metrics: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def keep_if_best(
        self, spec: HeadSpec, tensors: dict[str, torch.Tensor], scores: dict[str, Any], write: bool
    ) -> bool:
        """Acceptance can peak while the loss still falls, so the last head need not be the one to serve."""
        if self.best and scores["validation"]["acceptance_length"] < self.best["validation"]["acceptance_length"]:
            return False
        self.best = scores | self._record(spec)
        if write:
            name, architectures = verifier_reference(self.recipe.verifier), self.config.architectures or []
            pairing = Pairing(name, architectures, self.recipe.validation.draft_tokens)
            write_head(self.head, spec, tensors, "speculators", pairing, self.best)
        return True

    def finish(self) -> None:
        write_json(self.path / "run.json", read_json(self.path / "run.json") | {"finished": True})

    def _record(self, spec: HeadSpec) -> dict[str, Any]:
        """It is published with the head, so it holds no path."""
        recipe = self.recipe
        data = [
            {"hub_id": source.hub_id, "rows": report.kept, "tokens": report.tokens} | {"weight": settings.weight}
            for settings, source, report in zip(
                recipe.data.train, self.corpus.sources, self.corpus.reports, strict=False
            )
        ]
        settings = {
            f"train.{key}": value
            for key, value in recipe.train.model_dump(exclude={"state_budget_gb", "states_dir"}).items()
        }
        settings |= {"data.max_length": recipe.data.max_length, "seed": recipe.seed}
        return {
            "oldest_vllm": oldest_vllm(spec, "speculators", self.config),
            "verifier_revision": recipe.verifier.revision,
            "verifier_fingerprint": self.identity["verifier weights"],
            "mm_processor_kwargs": recipe.verifier.mm_processor_kwargs,
            "chat_template": self.corpus.template.custom,
            "chat_template_kwargs": recipe.data.chat_template_kwargs,
            "training": {"data": data, "settings": settings | {"warm start": recipe.head.init_from is not None}},
        }
