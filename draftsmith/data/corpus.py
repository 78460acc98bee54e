"""The tokenized sources of a job, as one numbered collection of samples."""

from collections.abc import Sequence

import datasets
import numpy as np
import pyarrow as pa
import torch

from draftsmith.data.cache import tokenized
from draftsmith.data.conversation import parse_conversation
from draftsmith.data.images import describe, load_image
from draftsmith.data.report import report_on
from draftsmith.data.rows import BadRow
from draftsmith.data.sample import Sample
from draftsmith.data.sources import Source
from draftsmith.data.template import Template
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
        self._files = [file["filename"] for table in tables for file in table.cache_files]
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
        return self.template.vision.pixel_inputs(images) if images and self.template.vision else {}

    def answer_token_counts(self, indices: np.ndarray) -> np.ndarray:
        """How often each token is a draft's target in these samples."""
        counts, repeats = np.zeros(self.template.vocab_size, np.int64), np.bincount(indices, minlength=len(self.rows))
        # Streamed, because the pages of a mapped file that have been read count as the process's memory.
        for batch in (batch for file in self._files for batch in pa.ipc.open_stream(pa.OSFile(file))):
            own, repeats = repeats[: len(batch)], repeats[len(batch) :]
            if own.any():
                input_ids, answers = batch["input_ids"].flatten().to_numpy(), batch["answers"]
                record = answers.value_parent_indices().to_numpy()
                spans = answers.flatten().flatten().to_numpy().reshape(-1, 2)
                starts, ends = (spans + batch["input_ids"].offsets.to_numpy()[record, None]).T
                # The tokens fall into runs that are by turns outside and inside an answer.
                edges = np.stack([starts + 1, ends], axis=1).ravel()
                weights = np.insert(own[record], np.arange(len(record) + 1), 0)
                np.add.at(counts, input_ids, weights.repeat(np.diff(edges, prepend=0, append=len(input_ids))))
        return counts
