"""Finding the coordinator, and riding through its loss."""

import signal
import socket

from proxy import Proxy
from support import ClientTest

import towline
from towline import errors


class ConnectionTest(ClientTest):
    def test_nobody_listens(self):
        address = self.reserve_address()
        with self.assertRaisesRegex(ConnectionError, f"no coordinator at {address}: .*refused"):
            towline.Client(address)
        with towline.Client(f"{address},{self.address}") as client:
            self.assertEqual(client.list_groups(), [])

    def test_a_listener_that_never_answers(self):
        silent = self.enterContext(socket.create_server(("127.0.0.1", 0)))
        with self.assertRaisesRegex(ConnectionError, "no answer .* within 0.1 s"):
            towline.Client(f"127.0.0.1:{silent.getsockname()[1]}", connect_timeout=0.1)

    def test_a_wrong_token(self):
        with self.assertRaisesRegex(errors.UnauthenticatedError, "coordinator at"):
            towline.Client(self.address, token="wrong")

    def test_a_unix_socket_and_namespaces(self):
        self.client.close()
        self.server.destroy()
        self.serve(listen=f"unix:{self.home}/socket")
        with (
            towline.Client(self.address) as one,
            towline.Client(self.address, namespace="n") as two,
        ):
            one.enqueue("g", "echo")
            self.assertEqual((len(one.list_groups()), len(two.list_groups())), (1, 0))


class RecoveryTest(ClientTest):
    def test_a_map_and_futures_ride_through_restarts(self):
        self.worker("w")
        futures, values = [], []
        for result in self.client.imap("echo", range(3000), returns=int, max_pending=400):
            values.append(result.value)
            futures.append(self.client.submit("g", "echo", result.value, returns=int))
            if result.index in (700, 2000):
                self.restart()
        self.assertEqual(values, list(range(3000)))
        self.assertEqual([future.result() for future in futures], values)
        self.assertEqual(self.client.get_group("g").counts.total, 3000)

    def test_lost_answers_add_no_task_twice(self):
        self.worker("w")
        proxy = Proxy(int(self.address.rpartition(":")[2]))
        self.addCleanup(proxy.close)
        with towline.Client(proxy.address) as client:
            futures = []
            for number in range(600):
                futures.append(client.submit([None, "g"][number // 5 % 2], "echo", number))
                if number % 100 == 99:
                    futures[-50].accepted()
                    proxy.cut()
            self.assertEqual([int(future.result()) for future in futures], list(range(600)))
            self.assertEqual([group.counts.total for group in client.list_groups()], [300, 300])

    def test_patience_ends_and_the_client_goes_on(self):
        self.worker("w")
        with towline.Client(self.address, patience=0.2) as client:
            future = client.submit(None, "missing")
            future.accepted()
            self.server.destroy()
            self.assertRaisesRegex(ConnectionError, self.address, future.result)
            with self.assertRaisesRegex(TimeoutError, "coordinator at"):
                client.get_group("g", timeout=0)
            self.assertRaises(ConnectionError, client.launch, "echo")
            self.serve()
            self.until(lambda: self.answers(client))
            self.assertEqual(client.launch("echo", "back"), b"back")

    def answers(self, client):
        try:
            return client.list_workers()
        except ConnectionError:
            return False

    def test_a_group_that_is_not_durable_is_lost_aloud(self):
        self.worker("w")
        future = self.client.submit(None, "missing", durable=False)
        future.accepted()
        self.restart()
        self.assertRaises(errors.NotFoundError, future.result)
        self.assertEqual(self.client.launch("echo", "x", durable=False), b"x")

    def test_a_frozen_coordinator_holds_back_the_submitter(self):
        self.server.send_signal(signal.SIGSTOP)
        submitted = 0
        with self.assertRaisesRegex(TimeoutError, "to be accepted"):
            while submitted < 99:
                self.client.submit("g", "echo", bytes(1 << 20), timeout=0)
                submitted += 1
        self.assertEqual(submitted, 16)
        self.server.send_signal(signal.SIGCONT)
        self.assertEqual(self.client.get_group("g").counts.total, 16)
