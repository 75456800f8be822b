"""`towline.Executor`, and the host that runs its calls. docs/executor.md is the manual."""
