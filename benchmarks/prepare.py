"""python benchmarks/prepare.py [--rows 20000 200000]: the time and peak memory of `draftsmith prepare`.

The rows are made up. One in 100 is longer than the length limit, and one in 50 has an inline image.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from base64 import b64encode
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from PIL import Image

VERIFIER = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLE = Path(__file__).parents[1] / "data" / "sample.jsonl"


def write_data(path: Path, count: int) -> None:
    chance, words = random.Random(0), SAMPLE.read_text(encoding="utf-8").split()

    def text(length: int) -> str:
        start = chance.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    with path.open("w") as file:
        for number in range(count):
            question = [{"type": "text", "text": f"{number} {text(25)}"}]
            if number % 50 == 1:
                picture = Image.frombytes("RGB", (8, 6), chance.randbytes(144)).resize((640, 480))
                picture.save(jpeg := BytesIO(), "JPEG")
                url = f"data:image/jpeg;base64,{b64encode(jpeg.getvalue()).decode()}"
                question.insert(0, {"type": "image_url", "image_url": {"url": url}})
            turns = [question, text(100)] + [text(20), text(200)] * (20 if number % 100 == 0 else 0)
            messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
            file.write(json.dumps({"messages": messages}) + "\n")


def prepare(data: Path, sample_memory: bool = True) -> tuple[dict, float, float]:
    """Its report, its seconds, and the peak MB of all its processes, with shared and mapped pages counted once."""
    command = [
        sys.executable,
        "-m",
        "draftsmith",
        "prepare",
        "--json",
        f"verifier.name={VERIFIER}",
        f"data.train={data}",
    ]
    start, peak = time.perf_counter(), 0
    job = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"DRAFTSMITH_CACHE": f"{data}.cache"})
    while job.poll() is None:
        with suppress(psutil.Error):
            if sample_memory:  # which takes a good share of a core
                peak = max(peak, sum(each.memory_full_info().pss for each in (job, *job.children(recursive=True))))
        time.sleep(0.5 if sample_memory else 0.02)
    return json.load(job.stdout), time.perf_counter() - start, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    with TemporaryDirectory() as scratch:
        for count in parser.parse_args().rows:
            write_data(data := Path(scratch) / f"{count}.jsonl", count)
            (report, seconds, peak), (_, again, _) = prepare(data), prepare(data, sample_memory=False)
            size = f"{data.stat().st_size / 1e6:,.0f} MB, {report['tokens']:,} tokens"
            print(f"{count:,} rows ({size}): {seconds:.1f} s, peak {peak:,.0f} MB; again {again:.1f} s", flush=True)

        write_data(data := Path(scratch) / "huge.jsonl", 40)
        with data.open("a") as file:
            file.write(json.dumps({"prompt": "a", "completion": "word " * 50_000_000}) + "\n")
        report, seconds, peak = prepare(data)
        print(f"40 rows and one of 250 MB: {seconds:.1f} s, peak {peak:,.0f} MB; dropped {report['dropped']}")


if __name__ == "__main__":
    main()
