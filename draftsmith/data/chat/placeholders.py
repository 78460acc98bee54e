"""A rendered prompt has one placeholder for each image or video. The verifier sees many tokens in its place."""

from collections.abc import Sequence
from typing import NamedTuple

from draftsmith.data.chat.template import Template
from draftsmith.data.media.reading import Shape
from draftsmith.data.read.rows import CANNOT_EXPRESS, BadRow
from draftsmith.data.shapes.parsing import a_or_an


class MediaTokens(NamedTuple):
    """The tokens that replace one placeholder."""

    kind: str
    input_ids: list[int]

    @classmethod
    def of(cls, shape: Shape, template: Template) -> "MediaTokens":
        assert template.vision  # or the image or video could not have been decoded
        kind = "video" if shape.timing else "image"
        return cls(kind, template.vision.token_ids(shape))


def expand_placeholders(
    prompt: list[int], media: Sequence[MediaTokens], template: Template
) -> tuple[list[int], tuple[tuple[int, int], ...]]:
    """The prompt with its placeholders replaced, and where each image or video then lies."""
    vision = template.vision
    if vision is None or (not media and template.media_ids.isdisjoint(prompt)):
        return prompt, ()
    waiting = {}  # placeholder -> its replacements, from the last to the first
    for kind, placeholder in vision.placeholder_ids.items():
        waiting[placeholder] = [tokens.input_ids for tokens in reversed(media) if tokens.kind == kind]
        if prompt.count(placeholder) < len(waiting[placeholder]):
            raise BadRow(CANNOT_EXPRESS, f"it leaves out {a_or_an(kind)}")

    expanded: list[int] = []
    spans = []
    skipped_index = None
    for index, token in enumerate(prompt):
        if index == skipped_index:
            continue
        if token not in template.media_ids:
            expanded.append(token)
            continue
        is_video = token == vision.placeholder_ids.get("video")
        if not waiting.get(token):
            name = template.tokenizer.convert_ids_to_tokens(token)
            kind = "video" if is_video else "image"
            raise BadRow(f"a placeholder without {a_or_an(kind)}", f"the text holds {name}")
        neighbours = (*expanded[-1:], *prompt[index + 1 : index + 2])
        if is_video and neighbours == vision.dropped_around_video:
            expanded.pop()
            skipped_index = index + 1
        replacement = waiting[token].pop()
        spans.append((len(expanded), len(expanded) + len(replacement)))
        expanded += replacement
    return expanded, tuple(spans)
