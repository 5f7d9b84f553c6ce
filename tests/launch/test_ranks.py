"""Several devices on one machine."""

import ipaddress
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import isoflop
from isoflop.study.folder import Study

ONE_JOB = "sweep.sizes=[{width:16}]"
"""At width 8 training is chaotic: any rounding, such as one rank's with half the micro-batch, moves a loss by 0.2%."""
TOLERANCE = 1e-6

FAKE_WORKER = """
import json, os, sys, time
from pathlib import Path

inbox = Path(sys.argv[sys.argv.index("--module") + 2])
ranks = json.loads(Path(sys.argv[sys.argv.index("--config_file") + 1]).read_text())["num_processes"]
while True:
    while not (inbox / "task.json").exists():
        time.sleep(0.01)
    task, start = json.loads((inbox / "task.json").read_text()), time.time()
    (inbox / "task.json").unlink()
    time.sleep(0.5)
    width, gpus = task["runs"][0]["shape"]["width"], os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    print(json.dumps({"width": width, "gpus": gpus, "ranks": ranks, "start": start, "end": time.time()}))
    (inbox / "answer").write_text('{"ending": "failed"}')
    (inbox / "answer").rename(inbox / "outcome.json")
"""


@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize("counts", [(2, 1), (1, 2)])
def test_stopped_under_one_count_of_ranks_and_resumed_under_the_other(
    counts, tmp_path, small, local, losses, until, in_mid_run
):
    """The first run is all the first count's, and the last goes on from its checkpoint under the second."""
    folder = tmp_path / "study"
    first, second = ([*small, ONE_JOB, f"dir={folder}", f"launcher.gpus_per_job={count}"] for count in counts)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(isoflop.run, first)
        until(folder, lambda: running.done() or (Study.exists(folder) and in_mid_run(folder)))
        assert isoflop.stop(folder) and running.result()[0].exit_reason == "stopped"
    assert list(folder.glob("jobs/*/checkpoints/*.safetensors"))
    isoflop.run(second)
    results = [result for _, _, result in Study.open(folder).states()]
    assert (results[0].execution.devices, results[-1].execution.devices) == counts
    assert losses(folder) == pytest.approx({run: local[run] for run in losses(folder)}, rel=TOLERANCE)


@pytest.mark.usefixtures("isolated")
@pytest.mark.parametrize(
    "variant",
    [["recipe.optimizer=muon"], ["model.architecture=mixtral", "model.experts=4", "model.top_k=2"], None],
    ids=["Muon", "a model of transformers", "the user's own code"],
)
def test_two_ranks_end_as_one_does(variant, own_code, tmp_path, tiny, losses):
    for ranks in (1, 2):
        own = [ONE_JOB, "sweep.budgets=[1e9]", *(variant or own_code), f"launcher.gpus_per_job={ranks}"]
        isoflop.run([*tiny, *own, f"dir={tmp_path / str(ranks)}"])
    assert [result.execution.devices for _, _, result in Study.open(tmp_path / "2").states()] == [2]
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), rel=1e-4)


@pytest.mark.usefixtures("isolated")
def test_the_ranks_of_one_machine_listen_on_loopback_alone(tmp_path, small, until, in_mid_run, monkeypatch):
    """Also where a site's profile names its own network. No NCCL runs here, so only its variables are checked."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "ib0")
    monkeypatch.setenv("PET_STANDALONE", "1")
    folder, listening = tmp_path / "study", set()

    def look():
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        listening.update(one.laddr.ip for one in psutil.net_connections() if one.status == "LISTEN" and one.pid in ours)
        return running.done() or (Study.exists(folder) and in_mid_run(folder))

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(isoflop.run, [*small, ONE_JOB, f"dir={folder}", "launcher.gpus_per_job=2"])
        variables = psutil.Process(until(folder, look, pause=0.05).pid).environ()
        assert isoflop.stop(folder)
    assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening), listening
    assert variables["NCCL_SOCKET_IFNAME"] == "lo"


def test_jobs_share_out_the_visible_gpus(tmp_path, small, monkeypatch, logs):
    """Through a wrapper, which puts a recorder in the worker's place."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-7f,2")
    monkeypatch.setattr("isoflop.training.gpus.gpu_names", lambda precision: ["a GPU"] * 3)
    (fake := tmp_path / "fake worker.py").write_text(FAKE_WORKER)
    folder = tmp_path / "study"
    large = ["launcher.gpus_per_job=2", "launcher.large_params=1e4"]
    wrapper = f"launcher.wrapper=\"{sys.executable} '{fake}'\""
    isoflop.run([*small, "sweep.seeds=[0,1]", "train.device=cuda", *large, wrapper, f"dir={folder}"])
    jobs = list(map(json.loads, logs(folder, "worker-*").splitlines()))
    assert sorted((job["width"], job["ranks"], len(job["gpus"])) for job in jobs) == sorted(
        [(8, 1, 1), (12, 1, 1), (16, 2, 2)] * 2
    )
    assert {gpu for job in jobs for gpu in job["gpus"]} == {"5", "GPU-7f", "2"}
    together = [(a, b) for a in jobs for b in jobs if a is not b and a["start"] <= b["start"] < a["end"]]
    assert together and not any(set(a["gpus"]) & set(b["gpus"]) for a, b in together)
