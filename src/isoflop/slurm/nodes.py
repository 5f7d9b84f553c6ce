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
from isoflop.study.storage import load, save
from isoflop.study.tasks import STOP_SIGNALS, Inbox

KILL_SECONDS = 10


@record
class Rendezvous:
    """What the nodes must agree on to start their ranks together."""

    launch: Launch
    ranks_per_node: int
    host: str
    port: int


class MultiNodeWorker(Worker):
    """A worker on several nodes. They must all see its inbox, and `devices` are those of the first."""

    def command(self, launch: Launch) -> list[str]:
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        rendezvous = Rendezvous(launch=launch, ranks_per_node=len(self.devices), host=socket.gethostname(), port=port)
        save(self.inbox.path / "rendezvous.json", rendezvous, durable=False)
        # Slurm 22.05 does not hand the job's --cpus-per-task down to a step.
        cpus = [f"--cpus-per-task={count}"] if (count := os.environ.get("SLURM_CPUS_PER_TASK")) else []
        srun = ["srun", "--ntasks-per-node=1", *cpus, "--kill-on-bad-exit", "--export=ALL"]
        return [*srun, sys.executable, "-P", "-m", "isoflop.slurm.nodes", str(self.inbox.path)]

    def kill(self) -> None:
        """Send SIGTERM first, on which srun kills its tasks. Killed itself, it would leave them holding their GPUs."""
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(KILL_SECONDS)
        super().kill()


def join(inbox: Inbox) -> None:
    rendezvous, nodes = load(inbox.path / "rendezvous.json", Rendezvous), int(os.environ["SLURM_STEP_NUM_NODES"])
    across = {
        "distributed_type": "MULTI_GPU",
        "use_cpu": False,
        "num_processes": nodes * rendezvous.ranks_per_node,
        "num_machines": nodes,
        "machine_rank": int(os.environ["SLURM_NODEID"]),  # the first node also runs the batch script
        "main_process_ip": rendezvous.host,
        "main_process_port": rendezvous.port,
        "same_network": True,
    }
    command = launch_command(inbox, rendezvous.ranks_per_node, rendezvous.launch, across)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # as Worker does
    os.execvpe(command[0], command, worker_environment(visible_gpus(rendezvous.ranks_per_node), rendezvous.launch))


if __name__ == "__main__":
    join(Inbox(Path(sys.argv[1])))
