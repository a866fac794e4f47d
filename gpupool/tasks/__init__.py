"""The kinds of task, and what a task sees of its worker."""
