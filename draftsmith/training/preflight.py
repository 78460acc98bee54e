"""Launches that would fail late, or not train as one job. They are refused before anything loads."""

import os
import shutil

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import compare_versions, parse_flag_from_env

from draftsmith.errors import UserError
from draftsmith.recipe.schema import TrainSettings

UNSUPPORTED = {
    "FSDP": "--use_fsdp",
    "MEGATRON_LM": "Megatron-LM",
    "PARALLELISM_CONFIG": "Tensor or context parallelism",
}
OLDEST_DEEPSPEED = "0.20.3"  # under ZeRO-2, 0.18.0 steps with the last pack's gradients alone
TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
LAUNCH = "accelerate launch --config_file train/ddp.yaml"


def refuse_unsound_launch() -> None:
    for name, feature in UNSUPPORTED.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{name}"):
            raise UserError(f"{feature} is not supported. Use `{LAUNCH}`; verifier.shard shards a large verifier.")
    _refuse_independent_copies()
    _refuse_shared_gpus()


def zero_stage(accelerator: Accelerator) -> int | None:
    if accelerator.distributed_type != DistributedType.DEEPSPEED:
        return None
    # It is an extra, so pip need not have looked at its version.
    if compare_versions("deepspeed", "<", OLDEST_DEEPSPEED):
        raise UserError(f"An old DeepSpeed can lose accumulated gradients. pip install 'deepspeed>={OLDEST_DEEPSPEED}'")
    plugin = accelerator.state.deepspeed_plugin
    config, stage = plugin.deepspeed_config, plugin.deepspeed_config.get("zero_optimization", {}).get("stage")
    if stage not in (1, 2):
        raise UserError(f"ZeRO stage {stage} is not supported. Use stage 1 or 2, or `{LAUNCH}`.")
    if config["zero_optimization"].get("offload_optimizer", {}).get("device", "none") != "none":
        raise UserError("Offloading the optimizer is not supported. Remove it from the DeepSpeed config.")
    if own := sorted(config.keys() & {"optimizer", "scheduler"}):
        raise UserError(f"The recipe sets the {own[0]}. Remove that section from the DeepSpeed config.")
    return stage


def require_compiler(device: torch.device, settings: TrainSettings) -> None:
    """Triton would look for one only at the first update, and many GPU containers have none."""
    has_one = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    # Since 2.14, torch also sends some of its plain operations to Triton.
    uses_triton = settings.compile or os.environ.get("TORCH_DISABLE_NATIVE_JIT") != "1"
    if device.type == "cuda" and uses_triton and not has_one:
        raise UserError(
            "torch needs a C compiler for its GPU kernels. Install one, as with `apt install build-essential`; or set "
            "TORCH_DISABLE_NATIVE_JIT=1 and pass train.compile=false."
        )


def _refuse_independent_copies() -> None:
    world = int(os.environ.get("WORLD_SIZE", "1"))
    launchers = world // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    for name in TASK_COUNTS:
        if (tasks := int(os.environ.get(name, "1"))) > launchers:
            raise UserError(
                f"{name} is {tasks}, and those tasks would train as independent copies. Run one `{LAUNCH}` on each "
                "node with --num_machines, as train/slurm.sh does; or unset that variable if they are separate jobs."
            )
    # What `accelerate launch` leaves when it was asked for several processes and has started one.
    if "WORLD_SIZE" not in os.environ and {"MASTER_PORT", "ACCELERATE_USE_CPU"} <= os.environ.keys():
        raise UserError(
            f"This launch asks for several processes, and has started one. Use `{LAUNCH}`, also on CPUs; "
            "or for one process, pass --num_processes 1 and unset MASTER_PORT."
        )


def _refuse_shared_gpus() -> None:
    """accelerate would load two verifiers onto one, and NCCL refuses that only afterwards."""
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if 0 < gpus < ranks:
        raise UserError(f"This node has {ranks} processes for {gpus} GPUs. Lower the launcher's --num_processes.")
