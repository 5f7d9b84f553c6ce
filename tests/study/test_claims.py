import json
import os
import shutil
import subprocess
import sys
import time

from isoflop.study import device_time
from isoflop.study.claims import LAPSE_SECONDS, hold, holder

HOLDER = """
import pathlib, sys
from isoflop.study.claims import hold
with hold(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_claim_lapses_when_its_process_dies(tmp_path):
    claim = tmp_path / "claim.json"
    with subprocess.Popen(
        [sys.executable, "-c", HOLDER, claim], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with hold(claim) as held:
            assert not held and holder(claim).pid == other.pid
        other.kill()
    with hold(claim) as held:
        assert held
    assert not claim.exists()


def test_a_claim_does_not_hold_in_a_copy_of_its_study(tmp_path):
    with hold(tmp_path / "a/claim.json"):
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        assert holder(tmp_path / "a/claim.json") and not holder(tmp_path / "b/claim.json")


def test_a_claim_from_another_host_lapses_in_silence_or_when_its_job_is_requeued(tmp_path, monkeypatch):
    claim = tmp_path / "claim.json"
    claim.write_text(json.dumps({"host": "elsewhere", "pid": 1, "started": 0, "slurm_job": "7", "path": str(claim)}))
    assert holder(claim)
    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", "7")
        assert not holder(claim)
    os.utime(claim, (0, time.time() - LAPSE_SECONDS - 1))
    assert not holder(claim)


def test_device_time_adds_up_devices_and_stops_counting_a_dead_worker(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(device_time.time, "time", lambda: now[0])
    with device_time.metered(tmp_path, devices=2, since=990):
        now[0] += 3
        assert device_time.device_time_used([tmp_path]) == (26, 2)
        shutil.copytree(tmp_path / "spent", tmp_path / "killed/spent")
    now[0] += 500
    assert device_time.device_time_used([tmp_path]) == (26, 0)
    assert device_time.device_time_used([tmp_path, tmp_path / "killed"]) == (46, 0)
