"""A module for `python -m towline.worker`. Its files are in the folder that it runs in."""

import ctypes
import os
import time

import executor_tasks as tasks

import towline


@towline.handler
def whoami(task: towline.TaskContext) -> list:
    return [task.worker, os.environ["TOWLINE_PROCESS"], os.getpid()]


@towline.handler
def hold() -> int:
    print("holding")
    return tasks.hold(".")


@towline.handler
def crash_on(item: int) -> int:
    return tasks.crash_on(7, item, "ran")


@towline.handler
def nap(seconds: float) -> None:
    tasks.note("started", os.getpid())
    time.sleep(seconds)


@towline.handler
def await_nap(task: towline.TaskContext) -> str:
    """Its child has the process's only slot when it is cancelled."""
    child = task.submit("nap", 600.0)
    tasks.note("group", child.accepted().group_id)
    return child.wait().failure.message


@towline.handler
def abandon_nap(task: towline.TaskContext) -> bytes:
    """Needs the process's only slot for another child, which the first still has."""
    child = task.submit("nap", 600.0)
    tasks.note("group", child.accepted().group_id)
    child.wait()
    return task.launch("echo", b"%d" % task.attempt)


@towline.handler
def variables(names: list) -> list:
    return [os.environ.get(name) for name in names]


@towline.handler
def hold_gpus() -> str:
    tasks.hold(".")
    return os.environ["CUDA_VISIBLE_DEVICES"]


@towline.handler
def hold_gil(seconds: int) -> int:
    """Returns the seconds that were left. A call through PyDLL keeps the GIL."""
    tasks.note("started", os.getpid())
    return ctypes.PyDLL(None).sleep(seconds)
