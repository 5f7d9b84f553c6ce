"""Train an isoFLOP sweep, fit its scaling law, and choose the size of a far larger run.

Each verb of the command is a function here. They load on first use, so that `advise` never waits for torch.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "UserError": "errors",
    "compose": "config.compose",
    "plan": "sweep.plan",
    "prepare": "sweep.begin",
    "calibrate": "sweep.calibrate",
    "tune": "dispatch.run",
    "run": "dispatch.run",
    "check": "dispatch.run",
    "status": "dispatch.status",
    "stop": "dispatch.status",
    "export": "training.export",
    "report": "reporting.report",
    "sync": "tracking.sync",
    "fit": "fitting.fit",
    "read_table": "tables.read",
    "load_law": "laws.load",
    "predict": "advice.predict",
    "advise": "advice.advise",
    "cost": "advice.cost",
    "compare": "comparing.compare",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'isoflop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"isoflop.{_HOMES[name]}"), name)
