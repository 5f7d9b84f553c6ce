"""Everything that knows Slurm: submitting a round, the jobs that it runs, and reading the queue."""
