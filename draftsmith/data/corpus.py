"""The tokenized sources of a run as one collection of samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from draftsmith.batch.packs import PlacedMedia, Sample
from draftsmith.data.answers import AnswerFile
from draftsmith.data.cache import CachedSource, count_targets, tokenized
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.template import Template
from draftsmith.data.entries import Picture, RowTokenizer
from draftsmith.data.media.locations import FAILED_DOWNLOAD
from draftsmith.data.media.reading import Decoded, Media, data_url
from draftsmith.data.read.rows import NO_ANSWER, BadRow
from draftsmith.data.report import BeyondMemory, LengthLimit, SourceReport, report_on
from draftsmith.data.requests import Samples
from draftsmith.data.shapes.logs import logged_sampling
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.sources import Source
from draftsmith.data.trees import work_of
from draftsmith.errors import UserError
from draftsmith.recipe.schema import DataSettings, SourceSettings, VerifierSettings


@dataclass(frozen=True)
class TrainingSource:
    """A source of data.train, before the verifier has answered it."""

    source: Source
    given: CachedSource | None  # its entries with the given answers; None if all its answers are to be replaced
    is_needed: bool  # the source cannot be trained on without the verifier's answers

    def rows_to_answer(self) -> Sequence[int]:
        if not self.source.settings.regenerate:
            return []
        if not self.given:
            return range(len(self.source))
        return self.given.column("row")[self.given.column("dropped") == NO_ANSWER].tolist()


@dataclass(frozen=True)
class CorpusReader:
    """Tokenizes sources, or finds them in the cache.

    Failed downloads are tried again only on request, or if the run could not start without them. Otherwise a resumed
    run would need the network, and could find other rows.
    """

    settings: DataSettings
    verifier: VerifierSettings
    template: Template
    max_bad_share: float
    retry_downloads: bool = False
    can_wait: bool = False  # whether a source may have no answers yet, because nothing is trained now

    def open_sources(self) -> list[TrainingSource]:
        """Check all training and validation sources now, before the verifier spends hours on its answers."""
        sources = [self._open(self._source(settings)) for settings in self.settings.train]
        _ = self._validation_sources
        return sources

    def tokenize(self, sources: list[TrainingSource], answers: Sequence[str | None]) -> "Corpus":
        """`answers` has the name of the verifier's own answers for each source that is to have them."""
        parts = []
        for opened, name in zip(sources, answers, strict=True):
            opened.source.answers = AnswerFile(name, replaces_all=not opened.given) if name else None
            entries = opened.given if opened.given and not name else self._entries(opened.source)
            parts.append(self._checked(opened.source, entries))
        all_sources, tables, reports = map(list, zip(*parts, *self._validation_sources, strict=True))
        return Corpus(all_sources, tables, reports, self.template, len(sources))

    def report(self, settings: SourceSettings) -> SourceReport:
        """A report on one source without the verifier's answers, whether or not a run could start on it."""
        source = self._source(settings)
        return report_on(source, self._entries(source), self._limit)

    def _open(self, source: Source) -> TrainingSource:
        if source.settings.regenerate is True:
            if not len(source):
                raise UserError(f"{source.name} has no rows.")
            return TrainingSource(source, None, is_needed=True)
        entries = self._entries(source)
        report = report_on(source, entries, self._limit)
        expected = report.once_answered() if source.settings.regenerate else report
        expected.require_enough(self.max_bad_share)
        return TrainingSource(source, entries, is_needed=bool(report.too_many(self.max_bad_share)))

    @cached_property
    def _validation_sources(self) -> list[tuple[Source, CachedSource, SourceReport]]:
        sources = [self._source(settings, for_training=False) for settings in self.settings.validation or []]
        return [self._checked(source, self._entries(source, takes_prompts=True)) for source in sources]

    @property
    def _limit(self) -> LengthLimit:
        return LengthLimit(self.settings.length_limit, self.template.max_positions)

    @cached_property
    def _writer(self) -> AnswerWriter:
        return AnswerWriter(self.template)

    def _source(self, settings: SourceSettings, *, for_training: bool = True) -> Source:
        return Source.of(
            settings,
            self.settings,
            for_training=for_training,
            text_only=self.template.vision is None,
            uses_harmony=self.template.uses_harmony,
            max_length=min(self.settings.length_limit, self.template.max_positions),
        )

    def _entries(self, source: Source, takes_prompts: bool = False) -> CachedSource:
        def is_final(cached: CachedSource) -> bool:
            if FAILED_DOWNLOAD not in cached.table["dropped"].unique().to_pylist():
                return True
            has_too_many = report_on(source, cached, self._limit).once_answered().too_many(self.settings.max_bad_share)
            return not (self.retry_downloads or has_too_many)

        tokenizer = RowTokenizer(source, self._writer, self.settings.length_limit, takes_prompts)
        return tokenized(tokenizer, self.settings, self.verifier, is_final)

    def _checked(self, source: Source, entries: CachedSource) -> tuple[Source, CachedSource, SourceReport]:
        report = report_on(source, entries, self._limit)
        will_be_answered = source.settings.regenerate and not source.answers and (report.kept or self.can_wait)
        expected = report.once_answered() if will_be_answered else report
        expected.require_enough(self.max_bad_share)
        return source, entries, report


class Corpus(Samples):
    """The samples of all sources, with the rows and the media that they come from."""

    def __init__(
        self,
        sources: list[Source],
        tables: list[CachedSource],
        reports: list[SourceReport],
        template: Template,
        for_training: int,  # how many of the sources are data.train's
    ) -> None:
        super().__init__(tables)
        self.sources = sources
        self.training_sources = sources[:for_training]
        self.template = template
        self.media_kinds = []
        if len(self.flattened("media_spans")[0]):
            self.media_kinds.append("image")
        if self.column("videos").any():
            self.media_kinds.append("video")

        requests = self.requests
        weights = [source.settings.weight for source in sources]
        self.is_distinct = requests.without_repeats(requests.source_of < for_training, weights)
        for source in range(for_training, len(sources)):  # each validation source has a figure of its own
            self.is_distinct |= requests.without_repeats(requests.source_of == source, weights)
        self.reports = []
        for source, report in enumerate(reports):
            is_kept = self.is_distinct & (requests.source_of == source)
            tokens = int((requests.ends - requests.starts)[is_kept].sum())
            repeats = report.requests - int(is_kept.sum())
            self.reports.append(replace(report, supervised_tokens=tokens, repeated_requests=repeats))

    @property
    def answer_tokens(self) -> float:
        """The answer tokens of the training sources, each source multiplied by its weight."""
        pairs = zip(self.training_sources, self.reports, strict=False)
        return sum(source.settings.weight * report.supervised_tokens for source, report in pairs)

    @property
    def work(self) -> np.ndarray:
        """The `work_of` each request if it is trained on alone."""
        return work_of(self.requests.ends, self.requests.ends - self.requests.starts - 1)

    def logged_sampling(self, requests: np.ndarray) -> list[dict[str, float | None]]:
        """The sampling options that each of these requests was sent with, as far as its row has them."""
        samples = self.requests.sample_of[requests]
        rows = (self.sources[self.source_of[sample]][int(self.rows[sample])] for sample in samples)
        return [logged_sampling(row) for row in rows]

    def leave_out_beyond(self, most_work: int) -> None:
        """Count as lost the requests that do not fit the device's memory even alone."""
        requests = self.requests
        answer_tokens = requests.ends - requests.starts
        work = self.work
        is_too_large = self.is_distinct & (work > most_work)
        self.is_distinct &= ~is_too_large
        for source in np.unique(requests.source_of[is_too_large]):
            lost = is_too_large & (requests.source_of == source)
            beyond = BeyondMemory(int(lost.sum()), most_work, int(work[lost].max()), int(requests.ends[lost].max()))
            tokens = self.reports[source].supervised_tokens - int(answer_tokens[lost].sum())
            self.reports[source] = replace(self.reports[source], supervised_tokens=tokens, beyond_memory=beyond)

    def place(self, index: int) -> str:
        return self.sources[self.source_of[index]].place(int(self.rows[index]))

    def pixel_inputs(self, indices: Sequence[int], samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        """Decode the media that have rows in `samples`, which are the entries `indices`, or parts of those."""
        pairs = zip(indices, samples, strict=True)
        return self.template.pixel_inputs(
            decoded for index, sample in pairs for _, decoded in self._decoded(index, sample, sample.shared)
        )

    def placed_media(self, indices: Sequence[int], samples: Sequence[Sample]) -> list[list[PlacedMedia]]:
        """Each sample's media as data URLs, for a server. A branch gets the media of its ancestors too."""
        vision = self.template.vision
        by_sample = []
        for index, sample in zip(indices, samples, strict=True):
            placed = []
            for (start, end), (media, _) in zip(sample.media_spans, self._decoded(index, sample, 0), strict=True):
                assert vision  # or the media could not have been decoded
                prompt_tokens = vision.as_in_a_prompt(media.kind)
                placed.append(PlacedMedia(start, end, prompt_tokens, media.kind, data_url(media), media.sampling))
            by_sample.append(placed)
        return by_sample

    def answer_token_counts(self, repeats: np.ndarray) -> np.ndarray:
        """How often each token is a draft's target, if each request is taken so many times."""
        counts = np.zeros(self.template.vocab_size, np.int64)
        for source, cached in enumerate(self.tables):
            of_source = repeats[self.requests.source_of == source].astype(np.int64)
            if of_source.any():
                counts += count_targets(cached.file, of_source, len(counts))
        return counts

    def _decoded(self, index: int, sample: Sample, start: int) -> Iterator[tuple[Media, Decoded]]:
        """The sample's media from the position `start` on. They must be the ones that it was tokenized with."""
        first = sum(span[0] < start for span in sample.media_spans)
        count = len(sample.media_spans)
        if first == count:
            return
        source = self.sources[self.source_of[index]]
        row = int(self.rows[index])
        digests = self.entry(index, "media_digests")
        try:
            row_media = []
            if row < len(source):
                row_media = parse_conversation(source[row], source.media_access(row)).media
            if len(row_media) < count:
                raise BadRow("it has lost an image or a video")
            for media, expected_digest in zip(row_media[first:count], digests[first:count], strict=True):
                decoded = self.template.decode(media)
                if Picture.of(decoded).digest != expected_digest:
                    raise BadRow(f"another {media.kind} than before", media.name)
                yield media, decoded
        except BadRow as problem:
            place = source.place(row) if row < len(source) else source.name
            raise UserError(f"{place}: {problem}\nIt changed during the run. Restore it.") from None
