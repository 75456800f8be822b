"""A call that gives up is not carried out later, or else says that its outcome is unknown."""

import asyncio
import contextlib
import os
import signal
import threading

from support import ClientTest

import towline

WITHDRAWN = "withdrawn unsent"
MAY_HAVE_RUN = "outcome is unknown: a task may have run"


class GivingUpTest(ClientTest):
    def begin_outage(self, client=None):
        """Returns once the client has noticed, so that it sends nothing."""

        def has_noticed():
            try:
                (client or self.client).list_groups(timeout=0.01)
            except (TimeoutError, ConnectionError) as error:
                return "no coordinator" in str(error)

        self.server.destroy()
        self.until(has_noticed)

    @contextlib.contextmanager
    def frozen(self):
        """Calls are sent, and not answered."""
        self.server.send_signal(signal.SIGSTOP)
        os.waitpid(self.server.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.server.send_signal(signal.SIGCONT)

    def count_tasks(self):
        """Calls take effect in order, so this counts whatever the client still had to send."""
        return sum(group.counts.total for group in self.client.list_groups())

    def test_an_enqueue_that_was_not_sent_is_withdrawn(self):
        self.begin_outage()
        self.client.submit("g", "echo", "before")
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            self.client.enqueue("g", "echo", range(20_000), timeout=0)
        self.client.submit("g", "echo", "after")
        self.serve()
        self.assertEqual(self.count_tasks(), 2)

    def test_an_enqueue_that_was_sent_says_how_to_repeat_it(self):
        self.client.enqueue("g", "echo", ["earlier"])
        with self.frozen():
            with self.assertRaisesRegex(TimeoutError, "outcome is unknown: .* first_index set to"):
                self.client.enqueue("g", "echo", ["a", "b"], timeout=1)
            with self.assertRaisesRegex(TimeoutError, "outcome is unknown: .* the same keys"):
                self.client.enqueue("h", "echo", ["a"], keys=["a"], timeout=1)
        self.client.enqueue("g", "echo", ["a", "b"], first_index=1)
        self.client.enqueue("h", "echo", ["a"], keys=["a"])
        self.assertEqual(self.count_tasks(), 4)

    def test_an_enqueue_that_was_partly_accepted_is_not_called_withdrawn(self):
        def inputs():
            yield "accepted"
            self.assertEqual(self.count_tasks(), 1)
            self.begin_outage()
            yield "unsent"

        with self.assertRaisesRegex(TimeoutError, "outcome is unknown"):
            self.client.enqueue("g", "echo", inputs(), timeout=0)
        self.serve()
        self.assertEqual(self.count_tasks(), 1)

    def test_a_refusal_leaves_no_doubt(self):
        self.client.enqueue("g", "echo", seal=True)
        with self.assertRaises(towline.errors.FailedPreconditionError) as refused:
            self.client.enqueue("g", "echo", ["a"])
        client = towline.Client.over(towline.AsyncClient(self.address, token="wrong"))
        with client, self.assertRaises(towline.errors.UnauthenticatedError) as turned_away:
            client.release("g")
        self.assertNotIn("unknown", f"{refused.exception} {turned_away.exception}")

    def test_submit_many_withdraws_the_tasks_whose_futures_nobody_gets(self):
        self.begin_outage()
        kept = self.client.submit("g", "echo", "kept")
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            self.client.submit_many("g", "echo", [bytes(1 << 19)] * 40, timeout=0)
        self.serve()
        self.assertEqual((kept.accepted().index, self.count_tasks()), (0, 1))

    def test_ctrl_c_withdraws_and_says_so(self):
        def inputs():
            yield "a"
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            yield "b"

        self.addCleanup(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.begin_outage()
        with self.assertRaises(KeyboardInterrupt) as caught:
            self.client.enqueue("g", "echo", inputs())
        self.assertIn(WITHDRAWN, caught.exception.__notes__[0])
        self.serve()
        self.assertEqual(self.count_tasks(), 0)

    def test_cancelled_launches_are_withdrawn_from_among_others(self):
        async def main():
            client = self.client.aio
            # The options make a second batch, which must close the gap.
            calls = [
                asyncio.create_task(client.launch("echo", n, returns=int, retries=n // 5))
                for n in range(10)
            ]
            calls.append(asyncio.create_task(client.enqueue("g", "echo", ["a"])))
            await asyncio.sleep(0)
            for n in (2, 0, 3, 9, 10):
                calls[n].cancel()
            await asyncio.sleep(0)
            calls.append(asyncio.create_task(client.launch("echo", 11, returns=int, retries=1)))
            await asyncio.sleep(0)
            self.serve()
            self.worker("w")
            return await asyncio.gather(*calls, return_exceptions=True)

        self.begin_outage()
        values = [value for value in asyncio.run(main()) if isinstance(value, int)]
        self.assertEqual(values, [1, 4, 5, 6, 7, 8, 11])
        self.assertEqual(self.count_tasks(), 7)

    def test_a_launch_says_whether_it_may_have_run(self):
        with self.assertRaisesRegex(TimeoutError, MAY_HAVE_RUN):
            self.client.launch("nobody", timeout=1)
        self.begin_outage()
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            self.client.launch("nobody", timeout=0)
        self.serve()
        self.assertEqual(self.count_tasks(), 1)

    def test_a_map_says_whether_a_task_may_have_run(self):
        with self.assertRaisesRegex(TimeoutError, MAY_HAVE_RUN):
            self.client.map("nobody", ["accepted"], timeout=1)
        with self.frozen(), self.assertRaisesRegex(TimeoutError, MAY_HAVE_RUN):
            self.client.map("nobody", ["sent"], timeout=1)
        self.assertEqual(self.count_tasks(), 0)
        self.begin_outage()
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            self.client.map("nobody", range(20_000), timeout=0)
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            next(self.client.imap("nobody", ["a"], timeout=0))
        self.serve()
        self.assertEqual(self.count_tasks(), 0)

    def test_an_interrupted_map_says_so_too(self):
        def inputs(first):
            yield "a"
            first()
            yield "b"
            raise KeyboardInterrupt

        def count_and_begin_outage():
            self.assertEqual(self.count_tasks(), 1)
            self.begin_outage()

        for first, note in (count_and_begin_outage, MAY_HAVE_RUN), (self.begin_outage, WITHDRAWN):
            with self.assertRaises(KeyboardInterrupt) as caught:
                self.client.map("nobody", inputs(first))
            self.assertIn(note, caught.exception.__notes__[0])

    def test_giving_up_during_an_upload_says_what_became_of_the_tasks(self):
        client, large = self.client, bytes(4 << 20)
        calls = [
            lambda: client.launch("echo", large, timeout=0),
            lambda: client.launch("echo", shared=large, timeout=0),
            lambda: client.map("echo", ["a", large], timeout=0),
            lambda: client.submit("g", "echo", large, timeout=0),
            lambda: client.submit_many("g", "echo", ["a", large], timeout=0),
            lambda: client.enqueue("g", "echo", ["a", large], timeout=0),
            lambda: client.enqueue("g", "echo", ["a"], shared=large, timeout=0),
            lambda: client.publish("topic", large, timeout=0),
            lambda: client.retry("g", shared=large, timeout=0),
        ]

        def inputs():
            yield "accepted"
            self.assertEqual(self.count_tasks(), 1)
            self.begin_outage()
            yield large

        with self.assertRaisesRegex(OSError, "outcome is unknown"):
            client.enqueue("g", "echo", inputs(), timeout=0)
        for number, call in enumerate(calls):
            with self.subTest(number), self.assertRaisesRegex(OSError, WITHDRAWN):
                call()
        self.serve()
        self.assertEqual(self.count_tasks(), 1)

    def test_a_broadcast_is_withdrawn(self):
        self.worker("a")
        self.worker("b")
        instances = towline.InstanceSet.find(self.client, names=["a", "b"])
        self.begin_outage()
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            instances.broadcast("echo", "x", timeout=0)
        with self.assertRaisesRegex(OSError, WITHDRAWN):
            instances.broadcast("echo", bytes(4 << 20), timeout=0)
        self.serve()
        self.assertEqual(self.count_tasks(), 0)

    def test_other_changes_say_what_became_of_them(self):
        self.client.enqueue("g", "nobody", ["a"])
        queue = self.client.open_queue("q")
        with self.frozen():
            with self.assertRaisesRegex(TimeoutError, "outcome is unknown: look at the tasks"):
                self.client.retry("g", timeout=1)
            with self.assertRaisesRegex(TimeoutError, "answer$"):
                self.client.get_group("g", timeout=0)
        self.begin_outage()
        for call in (self.client.cancel, self.client.release):
            with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
                call("g", timeout=0)
        with self.assertRaisesRegex(TimeoutError, WITHDRAWN):
            queue.put("item", timeout=0)
        self.serve()
        self.assertEqual(self.client.get_group("g").counts.waiting, 1)
        self.assertEqual(queue.info().waiting, 0)

    def test_the_end_of_patience_says_so_too(self):
        with towline.Client(self.address, patience=1) as client:
            queue = client.open_queue("q")
            self.server.send_signal(signal.SIGSTOP)
            os.waitpid(self.server.pid, os.WUNTRACED)
            sent = client.submit("g", "echo", "sent")
            client.publish("topic", "sent")
            self.assertRaises(TimeoutError, sent.accepted, 1)
            self.begin_outage(client)
            self.assertRaisesRegex(ConnectionError, "outcome is unknown", sent.result)
            self.assertRaisesRegex(ConnectionError, "unknown: look at the topic", client.flush)
            self.assertRaisesRegex(ConnectionError, WITHDRAWN, queue.put, "unsent")
            self.assertRaisesRegex(ConnectionError, WITHDRAWN, client.map, "echo", ["unsent"])
