"""How an Executor's calls, and the globals that they need, travel to its processes."""
