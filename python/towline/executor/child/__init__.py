"""What runs in the processes of an Executor's calls."""
