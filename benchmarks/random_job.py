"""python benchmarks/random_job.py FOLDER: a Qwen3-VL-8B with random weights, and conversations with generated pictures.

It writes FOLDER/verifier and FOLDER/rows.jsonl, on which `recipe=qwen3vl_8b` trains without a download, and the bare
prompts of FOLDER/prompts.jsonl.
"""

import argparse
import random
import sys
from itertools import cycle
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from workloads import random_model, verifier_config

from draftsmith.devices import default_device
from tests.support.rows import WORDS, chat, picture, random_rows, read_rows, write_rows
from tests.support.verifiers import ID, VISION_IDS, processor, save_verifier

PICTURE_SIZES = [(864, 864), (1024, 768), (640, 480), (672, 1280)]
PROMPTS_PER_GPU = 1500
MAX_PIXELS = 2**24  # as in the published processor


def write_verifier(folder: Path) -> None:
    """Its tokenizer has a token for each byte. The rest of the vocabulary is there for its cost."""
    config = verifier_config(full_size=True, sees=True)
    config.update(VISION_IDS)
    config.text_config.eos_token_id = ID["<|im_end|>"]
    torch.manual_seed(0)
    model = random_model(config, default_device(), torch.bfloat16)
    model.lm_head.weight[ID["<|endoftext|>"] :] = (
        0  # it writes only bytes, so every answer is text and runs to its limit
    )
    model.save_pretrained(folder, max_shard_size="4GB")
    byte_processor = processor("qwen3_vl")
    byte_processor.image_processor.size["longest_edge"] = MAX_PIXELS
    byte_processor.save_pretrained(folder)


def write_conversations(folder: Path) -> None:
    """About 750,000 tokens, half in rows with a picture. The longest answer fills a pack, as the estimate assumes."""
    generator = random.Random(0)

    def text(tokens: int) -> str:
        return " ".join(generator.choices(WORDS, k=tokens // 4))[:tokens]

    for number, size in enumerate(PICTURE_SIZES):
        picture(*size, seed=number).save(folder / f"{number}.jpg")
    rows = [chat(f"<image>{text(60)}", text(200), images=[f"{n % len(PICTURE_SIZES)}.jpg"]) for n in range(400)]
    rows += [chat(text(500), text(generator.randint(500, 2500))) for _ in range(170)]
    rows += [chat(text(60), text(15800)) for _ in range(2)]
    write_rows(folder / "rows.jsonl", rows)


def write_prompts(folder: Path, count: int) -> None:
    """The questions of the conversations, in turn. A number at the start keeps each from meeting the prefix cache."""
    rows = read_rows(folder / "rows.jsonl")
    random.Random(0).shuffle(rows)
    prompts = []
    for number, row in zip(range(count), cycle(rows)):
        prompts.append(chat(f"{number} {row['messages'][0]['content']}", images=row.get("images", [])))
    write_rows(folder / "prompts.jsonl", prompts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="a verifier of width 64, and 24 short conversations")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    if options.small:
        save_verifier("qwen3_vl", folder / "verifier")
        write_rows(folder / "rows.jsonl", random_rows(24, image_folder=folder))
        write_prompts(folder, 24)
    else:
        write_verifier(folder / "verifier")
        write_conversations(folder)
        write_prompts(folder, PROMPTS_PER_GPU * max(torch.cuda.device_count(), 1))


if __name__ == "__main__":
    main()
