"""python benchmarks/own_answers.py FOLDER ALPACA --out DIR: what the verifier's own answers gain, in real vLLM.

FOLDER is the race's. ALPACA is a JSON file with the original answers to its Alpaca prompts. Two heads train on the same
prompts, one on the original answers and one on the verifier's. Each original answer is cut to the length of the
verifier's longest, so that both sides have about as many tokens.
"""

import json
from pathlib import Path

from race_job import add_vllm_arguments, job_parser, score_in_vllm
from transformers import AutoTokenizer

from draftsmith import load_recipe, train
from draftsmith.files import read_json, write_json

MAX_ANSWER_TOKENS = 160  # of the race's data


def paired_rows(folder: Path, alpaca: Path, verifier: str) -> dict[str, list[dict]]:
    tokenizer = AutoTokenizer.from_pretrained(verifier)
    originals = {" ".join(f"{row['instruction']} {row['input']}".split()): row["output"] for row in read_json(alpaca)}
    sides: dict[str, list[dict]] = {"original": [], "own": []}
    for row in map(json.loads, (folder / "train.jsonl").read_text().splitlines()):
        question = row["messages"][0]
        if original := originals.get(" ".join(question["content"].split())):
            tokens = tokenizer.encode(original, add_special_tokens=False)
            answer = {"role": "assistant", "content": tokenizer.decode(tokens[:MAX_ANSWER_TOKENS])}
            reason = "length" if len(tokens) > MAX_ANSWER_TOKENS else "stop"
            sides["original"].append({"messages": [question, answer], "finish_reason": reason})
            sides["own"].append(row)
    return sides


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("alpaca", type=Path)
    add_vllm_arguments(parser, default="vllm")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    settings = ["head.draft_vocab_size=8192", "validation.every=100000", "validation.prompts=1"]
    for side, rows in paired_rows(options.folder, options.alpaca, load_recipe("smollm2_135m").verifier.name).items():
        data, file = options.out / f"{side}.jsonl", options.out / f"{side}.json"
        if not file.exists():
            data.write_text("".join(json.dumps(row) + "\n" for row in rows[: options.rows]))
            recipe = load_recipe("smollm2_135m", [*settings, f"data.train={data}", f"output_dir={options.out / side}"])
            head, prompts = train(recipe).head, options.folder / "eval.jsonl"
            write_json(file, score_in_vllm(recipe, head, prompts, options.vllm, options.vllm_args))
        result = read_json(file)
        print(f"{side:10} {result['acceptance_length']:.3f}  {result['accepted_per_position']} of {result['drafts']}")


if __name__ == "__main__":
    main()
