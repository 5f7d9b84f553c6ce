"""A study's jobs in Slurm's queue: listing them for `status`, and cancelling them for `stop`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from isoflop.errors import UserError
from isoflop.slurm import commands
from isoflop.slurm.submission import forget_ended, queue_lock, queued, submissions
from isoflop.study.folder import Study
from isoflop.text import listing


def read_queue(study: Study) -> tuple[list[commands.Entry], str | None]:
    """The study's jobs in the queue, or else why the queue cannot be read."""
    try:
        return [job.entry for job in queued(submissions([study]))], None
    except UserError as error:
        return [], str(error)


def queue_lines(entries: Sequence[commands.Entry]) -> Iterator[str]:
    jobs: dict[tuple[str, str], Counter[str]] = {}
    for entry in sorted(entries, key=lambda entry: int(entry.array)):
        reason = f" ({entry.reason})" if entry.state == "PENDING" and entry.reason != "None" else ""
        jobs.setdefault((entry.array, entry.name.rpartition(".")[2]), Counter())[entry.state.lower() + reason] += 1
    for (job, part), states in jobs.items():
        yield f"Slurm job {job}, {part}: {listing(f'{count} {state}' for state, count in states.items())}"


def cancel_waiting(study: Study) -> bool:
    """Cancel what waits in Slurm's queue, and say if anything was in it.

    A task that is training ends by the stop file, which leaves it all the time that its checkpoint takes.
    """
    if not (recorded := submissions([study])):
        return False
    for path in {path for submission in recorded for path in submission.studies if Study.exists(path)}:
        Study.open(path).stop_file.touch()
    if not commands.is_installed():
        return False
    with queue_lock([study]):
        live = forget_ended([study])
        commands.cancel(job.entry for job in live if not (job.work and job.entry.state in ("RUNNING", "COMPLETING")))
    return bool(live)
