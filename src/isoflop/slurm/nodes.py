"""A worker that spans the nodes of a Slurm job: `srun` runs this module on each, which becomes its launcher."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from isoflop.config.fields import record
from isoflop.launch.devices import visible_gpus
from isoflop.launch.process import Launch, Worker, launch_command, worker_environment
from isoflop.slurm.submission import dump, load
from isoflop.study.tasks import STOP_SIGNALS, Inbox

KILL_SECONDS = 10


@record
class Meeting:
    """What the nodes must agree on."""

    launch: Launch
    ranks: int
    """On each node."""
    host: str
    port: int


class SpreadWorker(Worker):
    """Its inbox must be on a disk that all nodes share. `devices` are those of the first node."""

    def command(self, launch: Launch) -> list[str]:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        meeting = Meeting(launch=launch, ranks=len(self.devices), host=socket.gethostname(), port=port)
        dump(self.inbox.path / "meeting.json", meeting)
        # Slurm 22.05 does not hand the job's --cpus-per-task down to a step.
        cpus = [f"--cpus-per-task={count}"] if (count := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        srun = ["srun", "--ntasks-per-node=1", *cpus, "--kill-on-bad-exit", "--export=ALL"]
        return [*srun, sys.executable, "-P", "-m", "isoflop.slurm.nodes", str(self.inbox.path)]

    def kill(self) -> None:
        """On SIGTERM srun kills its tasks. Killed itself, it would leave them holding their GPUs."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        super().kill()


def join(inbox: Inbox) -> None:
    meeting, nodes = load(inbox.path / "meeting.json", Meeting), int(os.environ["SLURM_STEP_NUM_NODES"])
    across = {
        "distributed_type": "MULTI_GPU",
        "use_cpu": False,
        "num_processes": nodes * meeting.ranks,
        "num_machines": nodes,
        "machine_rank": int(os.environ["SLURM_NODEID"]),  # the first node also runs the batch script
        "main_process_ip": meeting.host,
        "main_process_port": meeting.port,
        "same_network": True,
    }
    command = launch_command(inbox, meeting.ranks, meeting.launch, across)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # as Worker does
    os.execvpe(command[0], command, worker_environment(visible_gpus(meeting.ranks), meeting.launch))


if __name__ == "__main__":
    join(Inbox(Path(sys.argv[1])))
