"""A running vLLM server: one that we start and always stop, or someone's at a URL."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from draftsmith.engine.counters import Counters
from draftsmith.errors import UserError, first_line
from draftsmith.files import user_path

START_SECONDS, STOP_SECONDS, REQUEST_SECONDS = 3600, 20, 900
KEEPER = str(Path(__file__).with_name("keeper.py"))
# vLLM has ranks of its own, and would take these variables for theirs.
OF_A_LAUNCHER = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|ACCELERATE_\w+"
COUNTER = "vllm:spec_decode_num_{}_total"


class Server:
    def __init__(self, url: str, log: Path | None = None) -> None:
        self.url, self.log = url.rstrip("/").removesuffix("/v1"), log
        if not re.fullmatch(r"https?://(\[[\w:]+\]|[^:/\s]+)(:\d{1,5})?(/\S*)?", url):
            raise UserError(f"'{url}' is not a server's URL. Write it as http://HOST:PORT.")
        key = os.environ.get("VLLM_API_KEY") or "none"
        # A proxy from the environment cannot reach a server that we started on this machine.
        http = openai.DefaultHttpxClient(trust_env=log is None)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=REQUEST_SECONDS, http_client=http
        )

    def model(self, wanted: str | None = None) -> str:
        """The name of the wanted model if the server has it, and otherwise the name of its first model."""
        try:
            names = [model["id"] for model in json.loads(self._get("/v1/models"))["data"]]
            return wanted if wanted and wanted in names else names[0]
        except (ValueError, LookupError, TypeError):
            raise self.failure("lists no model at /v1/models. Is it an OpenAI-compatible server?") from None

    def version(self) -> str:
        return json.loads(self._get("/version"))["version"]

    def counters(self) -> Counters | None:
        """The counters since the server started, summed over its engines. None if it serves no head."""
        last = self._read_counters()
        # The counters of a request's last round can reach /metrics just after its reply.
        for _ in range(10):
            time.sleep(0.1)
            if last == (last := self._read_counters()):
                break
        return last

    def failure(self, what: str) -> UserError:
        if self.log is None:
            return UserError(f"The server at {self.url} {what}")
        return UserError(f"vLLM {what}\nIts log, {self.log}, says: {log_cause(self.log)}")

    def is_up(self, page: str = "/health") -> bool:
        try:
            self._get(page)
        except UserError as error:
            return isinstance(error.__context__, openai.AuthenticationError)  # waiting would not mend a wrong key
        return True

    def _read_counters(self) -> Counters | None:
        samples = [s for family in text_string_to_metric_families(self._get("/metrics")) for s in family.samples]
        accepted: dict[int, int] = {}
        for sample in samples:
            if sample.name == COUNTER.format("accepted_tokens_per_pos"):
                position = int(sample.labels["position"])
                accepted[position] = accepted.get(position, 0) + int(sample.value)
        drafts = sum(int(sample.value) for sample in samples if sample.name == COUNTER.format("drafts"))
        return Counters(drafts, tuple(accepted[position] for position in sorted(accepted))) if accepted else None

    def _get(self, path: str) -> str:
        try:
            return self.client.get(self.url + path, cast_to=str, options={"timeout": 60})
        except openai.AuthenticationError:
            raise self.failure("wants a key. Set VLLM_API_KEY.") from None
        except openai.APIError as error:
            raise self.failure(f"does not answer {path}: {first_line(error)}") from None


def find_program(executable: str) -> str | None:
    return shutil.which(executable, path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")


@contextmanager
def started(
    executable: str,
    arguments: Sequence[str],
    log: Path,
    variables: Mapping[str, str] | None = None,
    scratch: Path | None = None,
) -> Iterator[Server]:
    """Run `executable serve arguments` on loopback until the block ends, or this process does.

    `variables` are added to its environment, and its folder `scratch` is removed when it has ended.
    """
    if not (program := find_program(str(user_path(executable)))):
        raise UserError(
            f"Cannot find '{executable}'. Install vLLM, in any environment, and pass --vllm PATH/bin/vllm; "
            "or give a running server with --url. In a recipe, those are engine.vllm and engine.urls."
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    # vLLM calls tools of its own environment, such as ninja, by name.
    environment = {name: value for name, value in os.environ.items() if not re.fullmatch(OF_A_LAUNCHER, name)}
    environment |= {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ.get('PATH', '')}", **(variables or {})}
    log.parent.mkdir(parents=True, exist_ok=True)
    try:
        with log.open("w") as file:
            # In a process group of its own, so that its engine and workers can be stopped with it.
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
            )
    except OSError as error:
        raise UserError(
            f"Cannot run {program}: {error.strerror}. If its environment was moved, install it again."
        ) from None
    watch = [sys.executable, "-I", "-S", KEEPER, str(os.getpid()), str(process.pid), *[str(scratch)] * bool(scratch)]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    keeper = subprocess.Popen(watch, start_new_session=True, **quiet)  # type: ignore[call-overload]
    try:
        server, deadline = Server(f"http://127.0.0.1:{port}", log), time.monotonic() + START_SECONDS
        while not server.is_up():
            if process.poll() is not None:
                raise server.failure(f"stopped while starting, with status {process.returncode}.")
            if time.monotonic() > deadline:
                raise server.failure(f"did not start within {START_SECONDS} seconds.")
            time.sleep(0.5)
        yield server
    finally:
        _stop(process)
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        keeper.kill()
        keeper.wait()


def _stop(process: subprocess.Popen) -> None:
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def log_cause(log: Path) -> str:
    """The first exception in the log. The later ones only say that the engine has died."""
    without_colours = re.sub(r"\x1b\[[\d;]*m", "", log.read_text(errors="replace"))
    lines = [line for line in without_colours.splitlines() if line.strip()]
    for index, line in enumerate(lines):
        if "WARNING" not in line and (found := re.search(r"\b[\w.]*(Error|Exception|error): .+", line)):
            # pydantic puts its reason on the next line.
            reason = lines[index + 1 : index + 2] if "validation error" in line else []
            return " ".join([found[0], *reason])[:500]
    return lines[-1][:500] if lines else "nothing"
