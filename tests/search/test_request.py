import json
from pathlib import Path

import pytest

from isoflop.config.compose import compose
from isoflop.search.request import Request, with_sweep
from isoflop.study.folder import Study

STORED = Path(__file__).parents[1] / "study/stored/format-2"


def test_a_stored_study_finds_its_rounds_by_the_same_id():
    assert Request(config=Study.open(STORED).config()).id == json.loads((STORED / "request.json").read_text())["plan"]


@pytest.mark.parametrize(
    ("kind", "known"), [("sweep", "c166002c6f25"), ("tune", "bc135e33034a"), ("check", "89f287e264a3")]
)
def test_ids_are_those_that_released_versions_stored(kind, known):
    config = compose(["tune.batch=false", "sweep.seeds=[1]"])
    assert Request(kind=kind, config=config).id == known
    assert Request(kind=kind, config=with_sweep(config, max_hours=3)).id == known
