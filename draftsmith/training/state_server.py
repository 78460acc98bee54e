"""`serve-states`: this process becomes the vLLM server of a recipe's states, for trainers on other nodes."""

import os

from draftsmith.engine.launch import require_program, server_environment
from draftsmith.errors import UserError
from draftsmith.files import user_path
from draftsmith.recipe.schema import Recipe
from draftsmith.training.folder import earlier_pin
from draftsmith.training.initial import plan_initial_head
from draftsmith.verifier.commit import pin
from draftsmith.verifier.config import read_config
from draftsmith.verifier.served import state_server_arguments

GUARD = ["--middleware", "draftsmith.engine.guard.require_key"]


def serve_states(recipe: Recipe, folder: str, host: str, port: int) -> None:
    if not os.environ.get("VLLM_API_KEY"):
        raise UserError("Anyone on the network could use this server. Give it and the trainers a key in VLLM_API_KEY.")
    verifier = pin(recipe.verifier, earlier_pin(user_path(recipe.output_dir)))
    config = read_config(verifier)
    initial = plan_initial_head(recipe.head, verifier, config)
    recipe = initial.settle(recipe.model_copy(update={"verifier": verifier}))

    program = require_program(recipe.engine.vllm or "vllm")
    arguments = state_server_arguments(recipe, config, initial.spec.aux_layers, folder)
    command = [program, "serve", *arguments, *recipe.engine.args, *GUARD, "--host", host, "--port", str(port)]
    os.execve(program, command, server_environment(program))
