"""The round loop, with a launcher that makes its losses up."""

import errno
import math
import time

import pytest

from isoflop.errors import UserError
from isoflop.study.device_time import metered
from isoflop.sweep.loop import run_rounds

ADAPTIVE = "sweep.adaptive=true"


@pytest.fixture
def launcher(finish_run):
    class Scripted:
        """Its first rounds train nothing and end as `script` says, and the rest finish their runs."""

        def __init__(self, *script, repairs=0):
            self.script, self.repairs, self.rounds = list(script), repairs, 0

        def say(self, text):
            pass

        def train(self, due):
            self.rounds += 1
            if self.script:
                if isinstance(reason := self.script.pop(0), OSError):
                    raise reason
                return reason
            for search, runs in due:
                for run in runs:
                    finish_run(search.study, run, 2 + 0.01 * math.log(run.tokens / run.params / 25) ** 2)
            return "done"

    return Scripted


def test_rounds_go_on_until_every_study_has_ended(open_search, launcher):
    short, long = open_search("sweep.budgets=[8e10]", name="short"), open_search(ADAPTIVE, name="long")
    assert run_rounds([short, long], used := launcher()) == "done"
    assert used.rounds == len(long.rounds()) > len(short.rounds())
    assert long.next_round(long.rounds()) is None and not long.study.missing(long.study.runs())
    assert run_rounds([short, long], again := launcher()) == "done" and again.rounds == 0


@pytest.mark.parametrize("reason", ["stopped", "capped", "disk_full", None])
def test_a_round_that_is_cut_short_or_queued_is_the_last(open_search, launcher, reason):
    search = open_search()
    assert run_rounds([search], used := launcher(reason)) == reason and used.rounds == 1
    assert (search.study.path / "runs.csv").exists()
    assert run_rounds([search], next_job := launcher(), last=reason) == reason and next_job.rounds == 0


def test_the_studies_of_a_command_share_one_cap(open_search, launcher):
    searches = [open_search("sweep.max_hours=1", name=name) for name in "ab"]
    for search in searches:
        with metered(search.study.path, devices=1, since=time.time() - 1800):
            pass
    assert run_rounds(searches, used := launcher()) == "capped" and used.rounds == 0
    assert run_rounds(searches[:1], launcher()) == "done"


def test_a_token_store_is_repaired_twice_also_across_processes(open_search, launcher):
    assert run_rounds([open_search(name="mended")], launcher("damaged", "damaged")) == "done"
    with pytest.raises(UserError, match="keeps being damaged"):
        run_rounds([open_search()], launcher("damaged", "damaged", "damaged"))
    with pytest.raises(UserError, match="keeps being damaged"):
        run_rounds([open_search()], launcher(repairs=2), last="damaged")


def test_a_full_disk_ends_the_rounds_and_other_faults_are_raised(open_search, launcher):
    assert run_rounds([open_search()], launcher(OSError(errno.ENOSPC, "No space"))) == "disk_full"
    with pytest.raises(OSError, match="Broken"):
        run_rounds([open_search()], launcher(OSError(errno.EIO, "Broken")))
