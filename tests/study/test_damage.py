"""Small records, as a power cut or a failing disk leaves them."""

import shutil
from pathlib import Path

import pytest
import torch

import isoflop
from isoflop.files import digest
from isoflop.study.device_time import device_time_used
from isoflop.study.fallbacks import Fallback, fallbacks_of, record_crash_fallback, save_fallback
from isoflop.study.folder import Study
from isoflop.tracking.mirror import UploadLog
from isoflop.training.device import describe

STORED = Path(__file__).parent / "stored/format-1"
DAMAGE = pytest.mark.parametrize(
    "damage", [b"", b"\0" * 40, b"\xff\xfe{", b'{"devices": 1, "si', b"{}", b"[]", b"null"]
)


def plant(folder, damage, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(damage)


@DAMAGE
def test_status_goes_on_and_counts_the_sound_entries(damage, cli, tmp_path):
    shutil.copytree(STORED, folder := tmp_path / "study")
    plant(folder, damage, "spent/a.json", "fallbacks/a.json", "failures/a.json", "claims/a.json")
    assert device_time_used([folder]) == device_time_used([STORED])
    assert cli("status", folder).code == 0 and not isoflop.status(folder).active


@DAMAGE
def test_a_damaged_fallback_is_found_again_and_a_damaged_suspect_is_not_blamed(damage, tmp_path):
    fallback = Fallback(part="compile", device="a GPU", shape="width 8", cause="it crashed")
    save_fallback(tmp_path, fallback)
    plant(tmp_path, damage, *tmp_path.glob("fallbacks/*"), "suspect.json")
    assert not record_crash_fallback(tmp_path, tmp_path / "suspect.json") and fallbacks_of(tmp_path) == []
    save_fallback(tmp_path, fallback)
    assert fallbacks_of(tmp_path) == [fallback]


@pytest.mark.parametrize("damage", [b"", b"\0" * 12, b"\xff"])
def test_a_damaged_record_of_an_upload_is_none(damage, tmp_path):
    plant(tmp_path, damage, "run")
    assert UploadLog(tmp_path).entries == {}


def test_a_study_trains_and_reports_among_damaged_records(cli, tiny, tmp_path, monkeypatch):
    """They appear after the command has reset its failures, as they do for a Slurm job whose node lost power."""

    def damage(study):
        plant(study.path, b"", "spent/a.json", "fallbacks/a.json", "failures/a.json")
        limit_file = f"micro-batch-{digest(describe(torch.device('cpu'), 'fp32').name)}"
        for job in {run.job for run in isoflop.plan(command).runs}:
            plant(study.job_dir(job), b"\xff", "suspect.json", "progress.json", limit_file)

    monkeypatch.setattr(Study, "reset_failures", damage)
    command = [*tiny, f"dir={tmp_path}/study", "sweep.max_hours=1"]
    done = cli("run", *command)
    assert done.code == 0 and "Starting another" not in done.out + done.err
    assert isoflop.status(tmp_path / "study").counts["done"] == 6
    assert cli("report", tmp_path / "study").code == 0
