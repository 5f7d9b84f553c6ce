"""The installed client's own Runs and Run classes, over canned GraphQL answers in place of a server."""

import json
from types import SimpleNamespace

import pytest
import wandb
from wandb.apis.public import Runs

from isoflop.errors import UserError
from isoflop.tables.read import read_table


def node(name, state, data, loss):
    config = {"model": {"n_params": 1e8}, "data": {"name": data}, "tokens": 3e9, "_wandb": {"cli_version": "0"}}
    return {
        "id": name,
        "name": name,
        "displayName": "sweep",
        "projectId": "1",
        "group": None,
        "state": state,
        "config": json.dumps({key: {"value": value} for key, value in config.items()}),
        "summaryMetrics": json.dumps({"eval/loss": loss, "tokens": 2e9, "_step": 9}),
    }


@pytest.fixture
def server(monkeypatch, tmp_path):
    pages = [
        [node("a", "finished", "c4", 3.0), node("b", "crashed", "c4", 5.0)],
        [node("c", "finished", "pile", 2.5), node("d", "finished", "c4", "NaN")],
    ]
    asked = []

    def execute_graphql(query, variables):
        asked.append(dict(variables))
        if variables["project"] != "sweep":
            return {"project": None}
        page = int(variables.get("cursor") or 0)
        info = {"endCursor": str(page + 1), "hasNextPage": page == 0}
        edges = [{"node": run, "cursor": str(page + 1)} for run in pages[page]]
        return {"project": {"runCount": 4, "runs": {"edges": edges, "pageInfo": info}}}

    def runs(path, **options):
        return Runs(SimpleNamespace(execute_graphql=execute_graphql), *path.split("/"), **options)

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    monkeypatch.setattr(wandb, "Api", lambda: SimpleNamespace(runs=runs))
    return asked


def test_finished_runs_with_a_dotted_filter(server):
    table = read_table("wandb://team/sweep", where={"data.name": "c4"})
    assert table.frame["run"].tolist() == ["a", "d"]
    assert table.frame.loc[1, ["params", "tokens", "loss"]].tolist() == [1e8, 2e9, 3.0]
    assert table.frame["loss"].isna().tolist() == [False, True]
    assert [row.reason for row in table.dropped] == [
        "not finished: its status is 'crashed'",
        "left out by --where data.name=c4",
    ]
    assert len(server) == 2, "one request a page, and none for each run"


@pytest.mark.parametrize(("address", "cause"), [("wandb://team", "ENTITY/PROJECT"), ("wandb://team/typo", "typo")])
def test_a_wrong_address(server, address, cause):
    with pytest.raises(UserError, match=cause):
        read_table(address)


def test_a_csv_export_keeps_finished_runs(read, values):
    table = read(
        '"Name","State","Notes","Runtime","model.n_params","optim.lr","train/tokens","val/loss","old/loss"\n'
        '"calm-sun-1","finished","-","31","100000000","0.001","2000000000","3.0",""\n'
        '"warm-sea-2","killed","-","3","100000000","0.001","20000000","6.0",""\n'
    )
    assert values(table) == [[1e8, 2e9, 3.0]]
    assert table.frame["lr"].tolist() == [0.001]
    assert [row.row for row in table.dropped] == [3]
