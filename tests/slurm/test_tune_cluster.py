"""A search for a recipe on a real Slurm."""

import pytest

import isoflop
from isoflop.study.folder import Study


@pytest.mark.slurm
@pytest.mark.usefixtures("cluster")
def test_a_search_submits_its_own_later_rounds_and_ends_with_a_recipe(cli, until, logs, tiny, tmp_path):
    folder = tmp_path / "search"
    search = ["tune.sizes=[3.6K]", "tune.tokens_per_param=4", "tune.batch=false"]
    assert cli("tune", *tiny, *search, "launcher=slurm", "launcher.workers=null", f"dir={folder}").code == 0
    until(folder, lambda: not isoflop.status(folder).active, pause=0.5)
    study = Study.open(folder)
    assert len(study.rounds()) > 1 and not study.missing(study.runs())
    assert (folder / "conf/recipe/tuned.yaml").exists()
    assert "launcher=slurm launcher.workers=null recipe=tuned" in logs(folder)
