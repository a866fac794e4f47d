"""Seeing why a task is wrong, stuck or slow. See docs/diagnostics.md."""
