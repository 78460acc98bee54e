"""The tokenized sources of a job, as one numbered collection of samples."""

from collections.abc import Sequence
from pathlib import Path

import datasets
import numpy as np
import torch

from draftsmith.data.cache import tokenized
from draftsmith.data.conversation import parse_conversation
from draftsmith.data.images import describe, load_image
from draftsmith.data.report import report_on
from draftsmith.data.rows import BadRow
from draftsmith.data.sample import Sample
from draftsmith.data.sources import Source
from draftsmith.data.template import Template
from draftsmith.data.vocabulary import count_targets
from draftsmith.errors import UserError
from draftsmith.recipe.schema import Recipe


class Corpus:
    """The training sources come first, and then those for validation."""

    def __init__(self, recipe: Recipe, template: Template) -> None:
        self.template, settings = template, recipe.data
        self.sources = [Source(source, settings.image_root) for source in settings.train + (settings.validation or [])]
        self.reports, tables = [], []
        for source in self.sources:
            tables.append(tokenized(source, recipe, template))
            self.reports.append(report_on(source, tables[-1]))
            self.reports[-1].refuse_bad_data(settings.max_bad_share)

        self._table = datasets.concatenate_datasets(tables)
        self._files = [[Path(file["filename"]) for file in table.cache_files] for table in tables]
        # One entry for each record. A dropped row's record has length 0.
        self.source_of = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        self.rows, self.lengths, self.chains, self.openings, self.contents = (
            self._table.data[column].to_numpy() for column in ("row", "length", "chains", "opening", "content")
        )
        self.usable = np.flatnonzero(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        record = self._table[int(index)]
        return Sample(
            record["input_ids"],
            [(start, end) for start, end in record["answers"]],
            tuple((width, height) for width, height in record["image_sizes"]),
        )

    @property
    def has_images(self) -> bool:
        return any(len(chunk.flatten()) for chunk in self._table.data["image_sizes"].chunks)

    def first_prompt(self, index: int) -> Sample:
        """The sample up to its first answer."""
        sample, vision = self[index], self.template.vision
        input_ids, sizes = sample.input_ids[: sample.answers[0][0]], []
        if vision:
            placeholders = input_ids.count(vision.placeholder_id)
            for size in sample.image_sizes:
                placeholders -= vision.token_ids(size).count(vision.placeholder_id)
                if placeholders >= 0:
                    sizes.append(size)
        return Sample(input_ids, [], tuple(sizes))

    def place(self, index: int) -> str:
        return self.sources[self.source_of[index]].place(int(self.rows[index]))

    def pixel_inputs(self, indices: Sequence[int], samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        """Decode the images of `samples`, which are the records `indices` or begin as they do."""
        images = []
        for index, sample in zip(indices, samples, strict=True):
            if not sample.image_sizes:
                continue
            source = self.sources[self.source_of[index]]
            root = source.image_root(int(self.rows[index]))
            try:
                refs = parse_conversation(source[int(self.rows[index])]).images
                for ref, size in zip(refs, sample.image_sizes, strict=False):
                    images.append(load_image(ref, root))
                    if images[-1].size != size:
                        raise BadRow("resized image", describe(ref, root))
            except BadRow as problem:
                raise UserError(f"{self.place(index)}: {problem}\nIt changed during the run. Restore it.") from None
        return self.template.pixel_inputs(images)

    def answer_token_counts(self, indices: np.ndarray) -> np.ndarray:
        """How often each token is a draft's target in these samples."""
        repeats, size = np.bincount(indices, minlength=len(self.rows)), self.template.vocab_size
        counts = [count_targets(files, repeats[self.source_of == n], size) for n, files in enumerate(self._files)]
        return np.sum(counts, axis=0)
