"""The tokenized sources of a run as one collection of samples."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from draftsmith.batch.packs import Sample
from draftsmith.data.cache import CachedSource, count_targets, tokenized
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.conversation import parse_conversation
from draftsmith.data.chat.media import Decoded, pixel_digest
from draftsmith.data.chat.template import Template
from draftsmith.data.entries import RowTokenizer, first_prompt
from draftsmith.data.read.locations import FAILED_DOWNLOAD
from draftsmith.data.read.rows import BadRow, Numbering
from draftsmith.data.read.sources import Source
from draftsmith.data.report import SourceReport, report_on
from draftsmith.errors import UserError
from draftsmith.recipe.schema import DataSettings, VerifierSettings


def load_corpus(
    settings: DataSettings,
    verifier: VerifierSettings,
    template: Template,
    *,
    as_in_format_1: bool = False,
    retry_downloads: bool = False,
) -> "Corpus":
    """Tokenize the sources, or find them in the cache. The training sources come first, then those for validation.

    Failed downloads are tried again only on request, or if the run could not start without them. Otherwise a resumed
    run would need the network, and could find other rows.
    """

    def is_final(cached: CachedSource) -> bool:
        if FAILED_DOWNLOAD not in cached.table["dropped"].unique().to_pylist():
            return True
        return not (retry_downloads or report_on(source, cached).is_unusable(settings.max_bad_share))

    writer, sources, tables, reports = AnswerWriter(template), [], [], []
    for number, given in enumerate(settings.train + (settings.validation or [])):
        source, for_validation = (
            Source.of(given, settings, as_in_format_1=as_in_format_1),
            number >= len(settings.train),
        )
        tokenizer = RowTokenizer(source, writer, settings.max_length, for_validation and not as_in_format_1)
        sources.append(source)
        tables.append(tokenized(tokenizer, settings, verifier, is_final))
        reports.append(report_on(source, tables[-1]))
        reports[-1].refuse_bad_data(settings.max_bad_share)
    return Corpus(sources, tables, reports, template)


class Corpus:
    """The samples of all sources, numbered as the entries of the token cache are."""

    def __init__(
        self, sources: list[Source], tables: list[CachedSource], reports: list[SourceReport], template: Template
    ) -> None:
        self.sources, self.reports, self.template, self._tables = sources, reports, template, tables
        self._numbering = Numbering(cached.table for cached in tables)

        def column(name: str) -> np.ndarray:
            return np.concatenate([cached.column(name) for cached in tables])

        # These arrays have a value for each entry. A dropped row's entry has length 0.
        self.source_of = np.repeat(np.arange(len(tables)), [len(cached.table) for cached in tables])
        self.rows, self.lengths, self.chains = column("row"), column("length"), column("chains")
        self.openings, self.prompts, self.contents = column("opening"), column("prompt"), column("content")
        self.usable = np.flatnonzero(self.lengths)
        media = sum(len(chunk.flatten()) for cached in tables for chunk in cached.table["media_ends"].chunks)
        self.media_kinds = ["image"] * bool(media) + ["video"] * bool(column("videos").any())

    def __getitem__(self, index: int) -> Sample:
        entry = self._entry(index, "input_ids", "answers", "media_ends")
        return Sample(entry["input_ids"], [(start, end) for start, end in entry["answers"]], tuple(entry["media_ends"]))

    def samples_of(self, source: int) -> np.ndarray:
        start = self._numbering.starts[source]
        return start + np.flatnonzero(self.lengths[start : start + len(self._tables[source].table)])

    def by_source(self, samples: np.ndarray) -> list[np.ndarray]:
        """Ascending sample numbers, divided by their sources."""
        return np.split(samples, samples.searchsorted(self._numbering.starts[1:]))

    def first_prompt(self, index: int) -> Sample:
        return first_prompt(self[index])

    def place(self, index: int) -> str:
        return self.sources[self.source_of[index]].place(int(self.rows[index]))

    def pixel_inputs(self, indices: Sequence[int], samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        """Decode the media of `samples`, which are the entries `indices`, or the beginnings of those."""
        pairs = zip(indices, samples, strict=True)
        return self.template.pixel_inputs(
            one for i, sample in pairs for one in self._decoded(i, len(sample.media_ends))
        )

    def answer_token_counts(self, indices: np.ndarray) -> np.ndarray:
        """How often each token is a draft's target in these samples."""
        counts = np.zeros(self.template.vocab_size, np.int64)
        for source, own in enumerate(self.by_source(np.sort(indices))):
            if len(own):
                cached = self._tables[source]
                repeats = np.bincount(own - self._numbering.starts[source], minlength=len(cached.table))
                counts += count_targets(cached.file, repeats, len(counts))
        return counts

    def _entry(self, index: int, *columns: str) -> dict[str, list]:
        source, within = self._numbering.locate(int(index))
        return self._tables[source].table.fast_slice(within, 1).select(columns).to_pylist()[0]

    def _decoded(self, index: int, count: int) -> Iterator[Decoded]:
        """The entry's first media. They must be the ones that it was tokenized with."""
        if not count:
            return
        source, row = self.sources[self.source_of[index]], int(self.rows[index])
        digests = self._entry(index, "media_digests")["media_digests"][:count]
        try:
            media = parse_conversation(source[row], source.media_access(row)).media if row < len(source) else []
            if len(media) < count:
                raise BadRow("it has lost an image or a video")
            for one, wanted in zip(media, digests, strict=False):
                if pixel_digest(decoded := self.template.decode(one)) != wanted:
                    raise BadRow(f"another {one.kind} than before", one.name)
                yield decoded
        except BadRow as problem:
            place = source.place(row) if row < len(source) else source.name
            raise UserError(f"{place}: {problem}\nIt changed during the run. Restore it.") from None
