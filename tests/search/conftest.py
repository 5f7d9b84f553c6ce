import math

import pytest

from isoflop.sweep.local import in_order
from isoflop.sweep.loop import pending, tasks_for


@pytest.fixture(scope="session")
def train(finish_run):
    """Finishes a search's runs with made-up losses, in the local launcher's order, and returns them."""

    def finish_all(search, loss, most=math.inf, say=lambda reason: None):
        trained = []
        while runs := pending(search, say):
            for run in (run for task in in_order(tasks_for(search, runs, None)) for run in task.runs):
                if len(trained) >= most:
                    return trained
                finish_run(search.study, run, loss(run))
                trained.append(run)
        return trained

    return finish_all
