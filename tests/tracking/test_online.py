"""The online calls, against stand-ins that have the installed client's signatures and resume as wandb-core does."""

import inspect
import shutil
import socket
from collections import defaultdict
from threading import Event
from types import SimpleNamespace
from unittest.mock import create_autospec

import pandas as pd
import pytest
import wandb
from hypothesis import HealthCheck, given, settings, strategies as st
from wandb_workspaces.workspaces import _api

from isoflop.study.claims import hold
from isoflop.tables.read import read_table
from isoflop.tracking import client, mirror
from isoflop.tracking.client import choose_destination

KEY = "5ec7e7" + "a" * 34
INIT, RUN = inspect.signature(wandb.init), create_autospec(wandb.Run, instance=True)


class Run:
    entity, project_url = "team", "https://wandb.invalid/team/isoflop"

    def __init__(self, stored):
        assert all(hasattr(wandb.Run, name) for name in vars(Run) if not name.startswith("_"))
        self.stored, self.summary, stored.state = stored, stored.summary, "running"

    @property
    def step(self):
        return max(self.stored.steps, default=-1) + 1

    def __getattr__(self, name):
        return getattr(RUN, name)

    def log(self, data, **options):
        RUN.log(data, **options)
        self.stored.steps.append(options.get("step", self.step))

    def mark_preempting(self):
        self.stored.state = "preempted"

    def finish(self, exit_code):
        self.stored.state = self.stored.state.replace("running", "failed" if exit_code else "finished")


@pytest.fixture
def server(monkeypatch, here):
    runs = defaultdict(lambda: SimpleNamespace(steps=[], summary={}))
    server = SimpleNamespace(runs=runs, views=[], deleted=set(), down=False, real_init=wandb.init)

    def init(**options):
        INIT.bind(**options)
        if options["mode"] == "offline":
            return server.real_init(**options)
        if server.down:
            raise wandb.errors.CommError("connection refused")
        if options["id"] in server.deleted:
            raise wandb.errors.CommError(f"run {options['id']} was previously created and deleted; try a new run id")
        assert (options["resume"], options["reinit"]) == ("allow", "create_new")
        runs[options["id"]].config = options["config"]
        return Run(runs[options["id"]])

    def upsert(api, query, variables):
        server.views.append(variables)
        return {"upsertView": {"view": {"name": variables["name"], "id": "1"}}}

    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr(wandb, "Api", lambda: None)
    monkeypatch.setattr(_api, "execute_graphql", upsert)
    monkeypatch.setattr(_api, "get_app_url", lambda api: "https://wandb.invalid/")
    return server


def whole(made):
    return {made.id(run): [point.step for point in made.study.curve(run)] for run in made.runs}


def held(server):
    return {run_id: stored.steps for run_id, stored in server.runs.items()}


def test_an_offline_study_goes_online_once(server, here, lab, offline):
    made = lab().finish_all()
    here.sync(made.study)
    report = here.sync(made.study, "online")
    assert held(server) == whole(made)
    assert server.runs.keys() == offline(made.study.path).keys()
    assert len(list(made.study.path.glob("wandb/offline-run-*/*.wandb.synced"))) == 2
    (view,) = server.views
    assert (view["entityName"], view["projectName"]) == ("team", "isoflop")
    assert str(report) == f"W&B: 2 runs at https://wandb.invalid/team/isoflop?nw={view['name'][3:-2]}"

    again = here.sync(made.study, "online")
    assert (again.written, again.url, len(server.views)) == (0, report.url, 1)
    shutil.rmtree(made.study.path / "wandb")
    here.sync(made.study, "online")
    assert held(server) == whole(made)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=8)
@given(st.lists(st.tuples(st.lists(st.integers(0, 1200), max_size=3), st.integers(0, 2)), max_size=4))
def test_no_history_of_kills_leaves_a_gap_or_a_double(server, here, lab, lives):
    server.runs.clear()
    made = lab()
    first = made.runs[0]
    for positions, lost in lives:
        with hold(made.study.claim_file(first.job)), here.mirror(made.study, "online") as live:
            for step in positions:
                made.advance(first, step)
                live.update(last=False)
                assert set(whole(made)[made.id(first)]) <= set(held(server)[made.id(first)])
                assert server.runs[made.id(first)].state == "running"
        for stored in server.runs.values():  # the last points never arrived
            del stored.steps[max(0, len(stored.steps) - lost) :]
        shutil.rmtree(made.study.path / "wandb", ignore_errors=True)
    here.sync(made.finish_all().study, "online")
    assert held(server) == whole(made)
    assert {stored.state for stored in server.runs.values()} == {"finished"}


def test_a_deleted_run_comes_back_under_another_id(server, here, lab):
    made = lab().finish_all()
    server.deleted = {made.id(made.runs[0])}
    assert here.sync(made.study, "online").problem is None
    assert server.runs.keys() == {f"{made.id(made.runs[0])}-2", made.id(made.runs[1])}


def test_without_a_workspace_the_link_is_the_groups_and_the_next_sync_tries_again(server, here, lab, monkeypatch):
    study = lab().finish_all().study
    with monkeypatch.context() as patch:
        patch.setattr(_api, "execute_graphql", lambda *_: (_ for _ in ()).throw(wandb.Error("permission denied")))
        report = here.sync(study, "online")
    assert report.problem is None and "permission denied" in str(report)
    assert report.url.endswith(f"/groups/demo-{study.identity.uid}")
    assert "?nw=" in here.sync(study, "online").url


def test_logging_catches_up_when_the_server_comes_back(server, here, lab, monkeypatch):
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0)
    made, server.down, ending, problems = lab().finish_all(), True, Event(), []

    def tell(report):
        problems.append(report.problem)
        server.down = len(problems) < 2
        if report.url:
            ending.set()

    mirror.mirror_studies([made.study], here.destination("online"), tell, ending, Event())
    assert problems[:2] == ["connection refused"] * 2 and problems[-1] is None
    assert held(server) == whole(made)


def test_the_project_can_be_fitted_again(server, here, fitted):
    made = fitted()
    here.sync(made.study, "online")
    frame = read_table(pd.DataFrame([stored.config | stored.summary for stored in server.runs.values()])).frame
    assert sorted(frame.loss.dropna()) == sorted(row["loss"] for row in made.study.rows())


@pytest.mark.parametrize(
    ("login", "asked", "mode"),
    [
        (None, None, "offline"),
        (None, "online", "offline"),
        ("variable", None, "online"),
        ("netrc", None, "online"),
        ("netrc of another server", None, "offline"),
        ("variable", "offline", "offline"),
        ("variable", "wandb offline", "offline"),
        ("variable", "disabled", "disabled"),
    ],
)
def test_only_a_user_who_is_logged_in_goes_online(monkeypatch, tmp_path, login, asked, mode):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.delenv("WANDB_MODE")
    if login == "variable":
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    elif login:
        (tmp_path / "NETRC").write_text(
            f"machine 127.0.0.1:{9 if login == 'netrc' else 10} login user password {KEY}\n"
        )
    if asked == "wandb offline":
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb" / "settings").write_text("[default]\nmode = offline\n")
    elif asked:
        monkeypatch.setenv("WANDB_MODE", asked)
    assert choose_destination().mode == mode


def test_the_real_client_tries_a_closed_port_afresh_and_writes_no_key(here, lab, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setattr(client, "INIT_SECONDS", 0.3)
        monkeypatch.setattr(mirror, "RETRY_SECONDS", 0)
        study, ending, problems = lab(budgets=(2e10,)).finish_all().study, Event(), []

        def tell(report):
            if report.problem:
                problems.append(report.problem)
                ending.set()

        mirror.mirror_studies([study], choose_destination(), tell, ending, Event())
    assert len(problems) == 2 and all("connection refused" in problem for problem in problems), problems
    assert len(list(study.path.glob("wandb/run-*"))) == 1
    assert not [file for file in study.path.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
