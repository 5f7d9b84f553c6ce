"""The first program inside a worker's wrapper. It sets what a wrapper could undo, and becomes `accelerate launch`."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from isoflop.study.claims import announce
from isoflop.study.tasks import STOP_SIGNALS


def launcher_file(inbox: Path) -> Path:
    """The file that names this machine's `accelerate launch`, which may outlive the wrapper that started it."""
    return inbox / f"launcher-{socket.gethostname()}.json"


def _keep_off_the_network(inbox: Path) -> list[str]:
    """Set the variables, and return the arguments, under which the ranks of one machine listen on loopback alone.

    torch's TCP store listens on every interface, whatever address it is given, so files take its place: here for
    torchrun, and in `training.worker` for the ranks.
    """
    loopback = socket.if_indextoname(1)
    os.environ.pop("NCCL_COMM_ID", None)  # it would choose NCCL's address
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        # Options of torchrun that Accelerate has no names for.
        PET_RDZV_ENDPOINT=str(inbox / "rendezvous"),
        PET_LOCAL_ADDR="127.0.0.1",
    )
    return ["--rdzv_backend=c10d", "--rdzv_conf=store_type=file"]


def main(arguments: list[str]) -> None:
    """Become `accelerate launch`. The config file among the `arguments` must lie in the worker's inbox."""
    # `accelerate launch` kills its child soon after a signal, which can cut a checkpoint short. So it runs with the
    # signals blocked, and only the ranks unblock them. Apptainer, for one, clears a mask that is set outside it.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    config_file = Path(arguments[arguments.index("--config_file") + 1])
    settings, inbox = json.loads(config_file.read_bytes()), config_file.parent
    announce(launcher_file(inbox))
    if settings["num_machines"] == 1 and settings["num_processes"] > 1:
        arguments = [*_keep_off_the_network(inbox), *arguments]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "accelerate.commands.launch", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
