"""Towline and its peers in Python, each with two slots and behind one interface.

The libraries are imported only when their system starts. That is part of the start-up time, and
lets each system run where the others are not installed. Start them only under
isolation.measure_one, which gives them a home folder and a network namespace of their own.
"""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import os
import platform
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

SLOTS = 2
CHUNK_ITEMS = 1000
LISTENING = "listening on "
REDIS_ADDRESS = ("127.0.0.1", 6379)
REDIS_START_SECONDS = 30

# Has `identity` applied to each item, and returns the results in order.
Run = Callable[[list[bytes]], list[bytes]]


@dataclass(frozen=True)
class Graphs:
    """Calls whose futures can be arguments of other calls."""

    call: Callable[..., Any]  # Takes a function and its arguments, and returns a future.
    step: Callable[..., Any]  # The same, for a value that only other calls will need.
    get: Callable[[Any], Any]
    put: Callable[[Any], Any]


@dataclass(frozen=True)
class System:
    version: str
    submit: Run  # One call and one task for each item.
    map: Run  # One task for each item, by a call for many if there is one.
    chunked: Run  # One task for CHUNK_ITEMS, as a user who tunes would have it.
    graphs: Graphs | None = None
    # Starts an actor of class Counter, and returns what calls its `add` and awaits the result.
    counter: Callable[[], Callable[[int], int]] | None = None


@dataclass(frozen=True)
class Contender:
    title: str
    start: Callable[[], contextlib.AbstractContextManager[System]]
    # Those that take seconds for the usual numbers get fewer, at much the same rate.
    small_tasks: int = 3000
    large_tasks: int = 100


def identity(item: bytes) -> bytes:
    return item


def identity_of_each(items: Iterable[bytes]) -> list[bytes]:
    return [identity(item) for item in items]


class Counter:
    total = 0

    def add(self, number: int) -> int:
        self.total += number
        return self.total


class Opaque:
    """Items in which Dask does not look for futures. With a list it is many times as slow."""

    def __init__(self, items: list[bytes]) -> None:
        self._items = items

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._items)


def identity_of_each_opaquely(items: Opaque) -> Opaque:
    return Opaque(identity_of_each(items))


def _in_chunks(run: Callable[[list[list[bytes]]], Iterable[Iterable[bytes]]]) -> Run:
    def chunked(items: list[bytes]) -> list[bytes]:
        chunks = [items[i : i + CHUNK_ITEMS] for i in range(0, len(items), CHUNK_ITEMS)]
        return list(itertools.chain.from_iterable(run(chunks)))

    return chunked


def _of_executor(version: str, pool: concurrent.futures.Executor) -> System:
    return System(
        version,
        submit=lambda items: [each.result() for each in [pool.submit(identity, i) for i in items]],
        map=lambda items: list(pool.map(identity, items)),
        chunked=lambda items: list(pool.map(identity, items, chunksize=CHUNK_ITEMS)),
    )


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[None]:
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield
        finally:
            process.terminate()


@contextlib.contextmanager
def coordinator(scratch: bool = False) -> Iterator[str]:
    """Runs `towline serve` in the home folder, and yields its address."""
    program = os.environ.get("TOWLINE_BINARY", "towline")
    home = Path.home()
    flags = [f"--scratch={home}"] if scratch else ["--listen=127.0.0.1:0", f"--data={home}/data"]
    with subprocess.Popen(
        [program, "serve", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout is not None
            line = process.stdout.readline()
            if not line.startswith(LISTENING):
                sys.exit("the coordinator did not start")
            yield line.removeprefix(LISTENING).strip()
        finally:
            process.terminate()
            process.wait()


def worker_command(address: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "towline.worker", f"--address={address}", *arguments]


@contextlib.contextmanager
def _towline(address: str | None = None) -> Iterator[System]:
    with import_module("towline").Executor(SLOTS, address=address) as pool:

        def counter() -> Callable[[int], int]:
            handle = pool.actor(Counter)
            return lambda number: handle.add(number).result()

        step = pool.options(fetch=False).submit
        graphs = Graphs(pool.submit, step, lambda future: future.result(), pool.put)
        yield replace(_of_executor("", pool), graphs=graphs, counter=counter)


@contextlib.contextmanager
def _durable_towline() -> Iterator[System]:
    with (
        coordinator() as address,
        running(worker_command(address, "--pickle", f"--processes={SLOTS}")),
        _towline(address) as system,
    ):
        yield system


@contextlib.contextmanager
def _process_pool() -> Iterator[System]:
    with concurrent.futures.ProcessPoolExecutor(SLOTS) as pool:
        yield _of_executor(platform.python_version(), pool)


@contextlib.contextmanager
def _ray() -> Iterator[System]:
    # Each of these keeps Ray from one attempt to reach another host: to report its use, to find the
    # address of this machine, and to ask which cloud it is in.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    (Path.home() / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
    ray = import_module("ray")
    with ray.init(
        address="local",
        num_cpus=SLOTS,
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    ):

        def calling(function: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
            remote = ray.remote(function)
            return lambda items: ray.get([remote.remote(item) for item in items])

        remote_of = functools.cache(ray.remote)

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            return remote_of(function).remote(*arguments)

        def counter() -> Callable[[int], int]:
            handle = ray.remote(Counter).remote()
            return lambda number: ray.get(handle.add.remote(number))

        each = calling(identity)
        chunked = _in_chunks(calling(identity_of_each))
        graphs = Graphs(call, call, ray.get, ray.put)
        yield System(ray.__version__, each, each, chunked, graphs, counter)


@contextlib.contextmanager
def _dask() -> Iterator[System]:
    distributed = import_module("distributed")
    with distributed.Client(
        n_workers=SLOTS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:

        def mapping(function: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
            # A pure function's results would be remembered, and its arguments hashed.
            return lambda items: client.gather(client.map(function, items, pure=False))

        call = functools.partial(client.submit, pure=False)
        put = functools.partial(client.scatter, broadcast=True, hash=False)
        yield System(
            distributed.__version__,
            submit=lambda items: client.gather(
                [client.submit(identity, item, pure=False) for item in items]
            ),
            map=mapping(identity),
            chunked=_in_chunks(
                lambda chunks: mapping(identity_of_each_opaquely)([Opaque(c) for c in chunks])
            ),
            graphs=Graphs(call, call, lambda future: future.result(), put),
        )


def celery_app() -> Any:
    """Returns the application, which is the same in the caller and in the worker."""
    url = "redis://{}:{}".format(*REDIS_ADDRESS)
    app = import_module("celery").Celery(broker=url, backend=url)
    app.conf.task_serializer = app.conf.result_serializer = "pickle"  # JSON is slow with bytes.
    app.conf.accept_content = ["pickle"]
    for function in identity, identity_of_each:
        app.task(function, name=function.__name__)
    return app


def _await_redis() -> None:
    deadline = time.monotonic() + REDIS_START_SECONDS
    while True:
        try:
            return socket.create_connection(REDIS_ADDRESS).close()
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.005)


@contextlib.contextmanager
def _celery() -> Iterator[System]:
    os.environ["C_FORCE_ROOT"] = "1"  # Otherwise it does not unpickle as root.
    host, port = REDIS_ADDRESS
    flags = ["worker", f"--concurrency={SLOTS}", "--without-mingle", "--without-gossip"]
    serve = f"import systems; systems.celery_app().worker_main({flags})"
    with running(["redis-server", "--bind", host, "--port", str(port), "--save", ""]):
        _await_redis()
        with running([sys.executable, "-c", serve]):
            tasks = celery_app().tasks

            def calling(name: str) -> Callable[[list[Any]], list[Any]]:
                return lambda items: [each.get() for each in [tasks[name].delay(i) for i in items]]

            each = calling("identity")
            version = import_module("celery").__version__
            yield System(version, each, each, _in_chunks(calling("identity_of_each")))
            gc.collect()  # A result that outlives Redis tries for minutes to unsubscribe.


CONTENDERS = {
    "towline": Contender("Towline", _towline),
    "ray": Contender("Ray", _ray),
    "dask": Contender("Dask", _dask, small_tasks=400, large_tasks=20),
    "celery": Contender("Celery", _celery, small_tasks=400, large_tasks=20),
    "pool": Contender("ProcessPoolExecutor", _process_pool),
}

# Those that have `graphs`. "towline" is embedded, and "durable" on a coordinator of this machine.
WITH_GRAPHS = {"towline": _towline, "durable": _durable_towline, "ray": _ray, "dask": _dask}

# Those that have `counter`.
WITH_ACTORS = {"towline": _towline, "durable": _durable_towline, "ray": _ray}
