"""The two shell scripts that are written for each submission. What is the same for all of them is in slurm/."""

import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from isoflop.config.launcher import LauncherConfig
from isoflop.errors import UserError
from isoflop.files import package_data
from isoflop.slurm.arrays import Array, cpu_options, train_options
from isoflop.slurm.commands import Limits
from isoflop.slurm.submission import FINISH, PREPARE, Submission

SUBMIT = r"""# submit NAME OPTION... prints the job's id. A site's sbatch may print a banner around it.
submit() {
    local said line ids=() id='^(Submitted batch job )?([0-9]+)(;[^ ]+| on cluster [^ ]+)?$'
    said=$(sbatch --parsable --job-name="$1" "${@:2}") || { echo "$said" >&2; return 1; }
    while read -r line; do [[ $line =~ $id ]] && ids+=("${BASH_REMATCH[2]}"); done <<<"$said"
    if ((${#ids[@]} != 1)); then
        ids=()
        while read -r line; do [[ $line =~ ^([0-9]+)\| ]] && ids=("${BASH_REMATCH[1]}"); done \
            <<<"$(squeue --noheader --all --states=all --name="$1" --format='%F|')"
    fi
    ((${#ids[@]})) || { echo "sbatch gave no job id. $said" >&2; return 1; }
    echo "${ids[0]}"
}
"""


def sbatch_script(name: str) -> Path:
    return package_data("slurm") / f"{name}.sbatch"


def check_setup(launcher: LauncherConfig) -> None:
    for number, line in enumerate(launcher.setup, 1):
        if subprocess.run(["bash", "-n"], input=line.encode(), capture_output=True).returncode:
            raise UserError(f"Entry {number} of launcher.setup is not valid Bash. Check its quotes and brackets.")


def setup_script(submission: Submission, launcher: LauncherConfig) -> str:
    lines = ["# Every job of this submission sources this first.", f"ISOFLOP_PYTHON={shlex.quote(sys.executable)}"]
    if launcher.setup:
        log = shlex.quote(str(submission.folder / "setup.log"))
        kept = shlex.quote(f"{submission.folder}-setup.log")  # the folder goes when its jobs have ended
        lines += [
            "isoflop_setup() {",
            *(f"    eval {shlex.quote(line)} || return" for line in launcher.setup),
            "    set +x",
            "}",
            "# What these lines print may hold a credential, so it stays out of the study's logs.",
            f"isoflop_setup >>{log} 2>&1 || {{",
            "    { set +x; } 2>/dev/null",
            f"    install -m 600 {log} {kept}",
            f"    echo launcher.setup failed. See {kept} >&2",
            "    false",
            "}",
        ]
    return "\n".join([*lines, ""])


def submit_script(
    submission: Submission, arrays: Sequence[Array], earlier: Sequence[str], launcher: LauncherConfig, limits: Limits
) -> str:
    """Make submit.sh. `earlier` are the ids of this study's arrays that are already in the queue."""
    head = ["#!/bin/bash", "# Submits one round, and prints each job's id.", "set -euo pipefail", "", SUBMIT]
    return "\n".join([*head, *_calls(submission, arrays, earlier, launcher, limits)])


def _calls(
    submission: Submission, arrays: Sequence[Array], earlier: Sequence[str], launcher: LauncherConfig, limits: Limits
) -> Iterator[str]:
    tokens = max((timed.task.runs[-1].tokens for array in arrays for timed in array.tasks), default=0)
    on_cpu = cpu_options(tokens, launcher, limits)
    prepared = [f"${PREPARE}"] if PREPARE in submission.parts else []
    if prepared:
        yield _call(submission, PREPARE, on_cpu)
    before = list(earlier)
    for part, array in zip((part for part, work in submission.parts.items() if work), arrays, strict=True):
        options = train_options(array, launcher, submission.terms.gpu_request)
        if limits.array_size:
            throttle = f"%{launcher.workers}" if launcher.workers else ""
            options.append(f"--array=0-{len(array.tasks) - 1}{throttle}")
        # Slurm throttles each array by itself, so under a throttle they take turns.
        after = before if launcher.workers else sorted({job for timed in array.tasks for job in timed.after})
        yield _call(submission, part, options, prepared, after)
        before.append(f"${part}")
    yield _call(submission, FINISH, on_cpu, after=[*prepared, *before])


def _call(
    submission: Submission, part: str, options: Sequence[str], needs: Sequence[str] = (), after: Sequence[str] = ()
) -> str:
    is_array = any(option.startswith("--array") for option in options)
    log = submission.log_file(part, "%a" if is_array else 0)
    output = f"--output={str(log.parent).replace('%', '%%')}/{log.name}"
    waits = ",".join(":".join([kind, *jobs]) for kind, jobs in (("afterok", needs), ("afterany", after)) if jobs)
    folder = str(submission.folder)
    script = [sbatch_script("train"), folder, part] if submission.parts[part] else [sbatch_script(part), folder]
    lines = [
        shlex.quote(submission.job_name(part)),
        shlex.join(options),
        shlex.quote(output),
        *([f'--dependency="{waits}" --kill-on-invalid-dep=yes'] if waits else []),
        shlex.join(map(str, script)),
    ]
    joined = " \\\n    ".join(lines)
    return f'{part}=$(submit {joined})\necho {part} "${part}"\n'
