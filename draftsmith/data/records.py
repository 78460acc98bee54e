"""A row -> its records in the token cache: one for each sample, or one that says why the row was dropped."""

import hashlib
from array import array
from pathlib import Path
from typing import Any

from datasets import Features, List, Value

from draftsmith.data.conversation import IMAGE, Conversation, parse_conversation
from draftsmith.data.images import load_image, locate
from draftsmith.data.rows import TOO_LONG, BadRow
from draftsmith.data.sources import Source
from draftsmith.data.template import Template
from draftsmith.data.tokens import given_tokens, tokenize

FEATURES = Features(
    row=Value("int64"),
    input_ids=List(Value("int32")),
    answers=List(List(Value("int32"))),
    image_sizes=List(List(Value("int32"))),
    length=Value("int32"),  # 0 for a dropped row
    chains=Value("int32"),
    opening=Value("int64"),  # equal for conversations whose first user turn is the same
    content=Value("int64"),  # equal for samples with the same tokens, answers and pixels
    # These are about the whole row, and stand in its first record.
    lost=Value("int64"),
    image_files=List(Value("string")),
    dropped=Value("string"),
    message=Value("string"),
    warning=Value("string"),
)
STRAY_MARKER = "have an <image> placeholder without an image, and are trained as text. Their images belong in `images`."
UNUSED_REASONING = "have reasoning, which this chat template does not write. Only their answers are trained on."
_BLANK = dict.fromkeys(FEATURES) | dict.fromkeys(("length", "chains", "opening", "content", "lost"), 0)


def row_records(source: Source, row: int, template: Template, max_length: int) -> list[dict[str, Any]]:
    about: dict[str, Any] = {}
    try:
        fields, pixels = source[row], []
        if "messages" in fields:
            conversation, root = parse_conversation(fields), source.image_root(row)
            about["image_files"] = _image_files(conversation, root)
            # Decoded in full: a truncated file has a sound header, and must not stop the run hours later.
            images = (load_image(ref, root) for ref in conversation.images)
            pixels = [(image.size, _number(image.tobytes())) for image in images]
            samples, about["lost"] = tokenize(conversation, [size for size, _ in pixels], template, max_length)
            about["warning"] = _warning(conversation, template)
            first: list[Any] = next((m["content"] for m in conversation.messages if m["role"] == "user"), [])
            opening: Any = (first, pixels[: first.count(IMAGE)])
        else:
            samples, about["lost"] = given_tokens(fields, template, max_length)
            opening = [sample.input_ids[: sample.answers[0][0]] for sample in samples]
        if "absent_column" in fields:
            about["warning"] = f"have nothing in the mapped column `{fields['absent_column']}`."
        if not samples:
            raise BadRow(TOO_LONG)
    except BadRow as problem:
        message = f"{source.place(row)}: {problem}".encode(errors="replace").decode()
        return [_BLANK | about | {"row": row, "dropped": problem.reason, "message": message, "warning": None}]

    records: list[dict[str, Any]] = []
    for sample in samples:
        rest = ascii((sample.answers, pixels[: len(sample.image_sizes)])).encode()
        numbers = {"opening": _number(ascii(opening).encode()), "content": _number(array("i", sample.input_ids), rest)}
        sizes = {"length": len(sample.input_ids), "chains": sample.chains}
        records.append(_BLANK | vars(sample) | {"row": row} | numbers | sizes | ({} if records else about))
    return records


def _image_files(conversation: Conversation, root: Path) -> list[str]:
    named = (ref for ref in conversation.images if isinstance(ref, str) and not ref.startswith("data:"))
    return [str(locate(ref, root))[:4096].encode(errors="replace").decode() for ref in named]


def _warning(conversation: Conversation, template: Template) -> str | None:
    if template.vision and conversation.has_stray_marker:
        return STRAY_MARKER
    if any("reasoning" in answer for answer in conversation.answers.values()) and not template.thinks:
        return UNUSED_REASONING
    return None


def _number(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], signed=True)
