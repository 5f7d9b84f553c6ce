"""From budgets to runs, and what they take: shapes, hyperparameters, jobs, memory, tokens, time and money."""
