"""Trains a short study, and checks what a sound device must show in it, whatever the corpus.

python scripts/bench/gpu_study.py experiment=gpu_quick dir=FOLDER
"""

import sys

import isoflop
from isoflop.planning.hours import device_seconds
from isoflop.study.folder import Study

TIME_TOLERANCE = 0.2


def main():
    overrides = [*sys.argv[1:], "wandb.mode=disabled"]
    isoflop.prepare(overrides)
    rates = isoflop.calibrate(overrides)
    workers = isoflop.plan(overrides).workers
    (conclusion,) = isoflop.run(overrides)
    study, status = Study.open(conclusion.path), conclusion.status
    # An adaptive study adds runs where its losses call for them, so the estimate is for those that it trained.
    estimate = device_seconds(study.config(), study.manifest, study.runs(), rates, workers, study.runs())
    took = 3600 * status.device_hours
    print(f"Its runs were estimated at {estimate:.0f} s, and took {took:.0f} s.")
    losses = [budget.loss for budget in status.budgets]
    problems = {
        "Not every run finished with a loss.": status.counts["done"] < len(study.runs()),
        "A part of the fast path failed its self-check.": status.fallbacks,
        "The best loss does not fall from budget to budget.": None in losses or losses != sorted(losses, reverse=True),
        # Where the others lie depends on the text: the smallest size may be too large for the first budgets.
        "Under two minima are bracketed.": sum(budget.bracketed for budget in status.budgets) < 2,
        f"The estimate is off by over {TIME_TOLERANCE:.0%}.": abs(estimate / took - 1) > TIME_TOLERANCE,
    }
    sys.exit("\n".join(text for text, found in problems.items() if found) or None)


if __name__ == "__main__":
    main()
