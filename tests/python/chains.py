"""Middlewares for the tests of chains. What they do is in the context's field `log`."""

import threading
import unittest

from fixture import TIMEOUT_SECONDS

from towline.middleware import Chain


class Gate:
    """Orders threads. It opens for good after `count` calls of `open`."""

    def __init__(self, count=1):
        self.changed = threading.Condition()
        self.count = count

    def open(self, _=None):
        with self.changed:
            self.count -= 1
            self.changed.notify_all()

    def wait(self, _=None):
        with self.changed:
            assert self.changed.wait_for(lambda: self.count <= 0, TIMEOUT_SECONDS)

    def meet(self):
        self.open()
        self.wait()


class Broken(Exception):
    pass


def log(context, entry):
    context.setdefault("log", []).append(entry)


def logs(entry, after=None, then=None):
    """Waits for the gate `after`, logs, sets the field `result`, and opens the gate `then`."""

    def middleware(context):
        if after:
            after.wait()
        log(context, entry)
        context["result"] = entry
        if then:
            then.open()

    return middleware


def brackets(name):
    def middleware(context):
        log(context, f"{name}(")
        yield
        log(context, f"){name}")

    return middleware


def fails(_):
    raise Broken("broken")


class ChainTest(unittest.TestCase):
    def chain(self, *middlewares, **options):
        chain = self.enterContext(Chain(**options))
        for middleware in middlewares:
            chain.use(middleware)
        return chain

    def assert_log(self, chain, expected):
        self.assertEqual(chain.context.get("log", []), expected)
