"""Runs in vLLM's environment: `offline.py JOB.json RESULT.json` serves a job's prompts and saves the counters."""

import json
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams


def counters(llm):
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    if "drafts" not in metrics:
        return None
    return {"drafts": metrics["drafts"].value, "accepted_per_position": metrics["accepted_tokens_per_pos"].values}


def record_block_drafts(requests):
    """Add the drafts of each round to the last list in `requests`."""
    from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

    propose = DFlashSpeculator.propose

    def recording(*arguments, **options):
        drafts = propose(*arguments, **options)
        requests[-1].append(drafts[0].tolist())
        return drafts

    DFlashSpeculator.propose = recording


def main(job_file, result_file):
    job = json.loads(Path(job_file).read_text())
    if os.environ.get("WITHOUT_OUTER_VIDEO_MARKERS"):  # vLLM 0.35 takes this branch with transformers 5.25
        from vllm.model_executor.models.qwen3_vl import Qwen3VLMultiModalProcessor

        Qwen3VLMultiModalProcessor._expands_only_video_token = staticmethod(lambda processor: False)
    llm = LLM(enforce_eager=True, disable_log_stats=False, distributed_executor_backend="uni", **job["engine"])
    # As a server does, this starts from the verifier's generation config.
    sampling = SamplingParams(**llm.model_config.get_diff_sampling_param() | job["sampling"])
    result = {name: [] for name in ("prompts", "answers", "counters", "drafts")}
    result["v2_runner"] = llm.llm_engine.vllm_config.use_v2_model_runner
    if job["engine"].get("speculative_config", {}).get("method") in ("dspark", "dflash"):
        record_block_drafts(result["drafts"])
    for conversation in job["conversations"]:
        result["drafts"].append([])
        (output,) = llm.chat(conversation, sampling, use_tqdm=False)
        result["prompts"].append(output.prompt_token_ids)
        result["answers"].append(list(output.outputs[0].token_ids))
        result["counters"].append(counters(llm))  # of all requests so far
    Path(result_file).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
