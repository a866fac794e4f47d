"""What every call is made of: a task, rows of arguments, and a sink for the results."""
