"""The pieces that carry many tasks at once: packs, and a worker's outbox."""

import unittest
from unittest import mock

from towline import Packet, errors
from towline._base.failures import make_failure
from towline._base.limits import BATCH_BYTES, KIB
from towline._base.packs import read_pack
from towline.v1 import worker_pb2
from towline.v1.packet_pb2 import Pack
from towline.worker.options import WorkerOptions
from towline.worker.outbox import Outbox
from towline.worker.stream import WorkStream
from towline.worker.tasks import Delivery


def send(outbox):
    """The outcomes of the next message as the coordinator reads them, and how many were packed."""
    request = worker_pb2.WorkRequest()
    outbox.write(request)
    packed = request.packed_outcomes
    outcomes = [
        (attempt_id, output, None, nanos)
        for attempt_id, output, nanos in zip(
            packed.attempt_ids, read_pack(packed.outputs), packed.run_nanos, strict=True
        )
    ]
    for outcome in request.outcomes:
        output = outcome.output if outcome.output.type else outcome.output.data
        failure = outcome.failure if outcome.HasField("failure") else None
        outcomes.append((outcome.attempt_id, output, failure, outcome.run_time.ToNanoseconds()))
    return outcomes, len(packed.attempt_ids)


class PackTest(unittest.TestCase):
    def test_sizes_must_match_the_data(self):
        self.assertEqual(read_pack(Pack(data=b"abc", sizes=[0, 1, 2, 0])), [b"", b"a", b"bc", b""])
        for sizes in [2], [2, 2]:
            self.assertRaises(errors.InternalError, read_pack, Pack(data=b"abc", sizes=sizes))

    def test_packed_tasks_come_first_and_can_be_claimed(self):
        batch = worker_pb2.Batch(group_id=7)
        batch.packed_tasks.first_attempt_id, batch.packed_tasks.first_index = 1 << 63, 10
        batch.packed_tasks.inputs.CopyFrom(Pack(data=b"ab", sizes=[1, 1]))
        batch.tasks.add(attempt_id=5, index=3, generation=1, earlier_attempts=2).input.data = b"c"
        delivery = Delivery(batch, None)
        tasks = delivery.unpack()
        self.assertEqual([task[2] for task in tasks], [b"a", b"b", Packet(data=b"c")])
        claims = [delivery.origins.claim(task[0]) for task in tasks]
        self.assertEqual(
            [(c.attempt_id, c.group_id, c.index, c.generation, c.earlier_attempts) for c in claims],
            [(1 << 63, 7, 10, 0, 0), ((1 << 63) + 1, 7, 11, 0, 0), (5, 7, 3, 1, 2)],
        )


class BacklogTest(unittest.TestCase):
    def test_an_overtaker_goes_to_the_front(self):
        stream = WorkStream(mock.Mock(), WorkerOptions("w"), ["work"])
        stream._engine = stream._link = mock.Mock()
        response = worker_pb2.WorkResponse()
        for attempt_id in 1, 2, 3:
            response.batches.add(overtakes=attempt_id == 3).tasks.add(attempt_id=attempt_id)
        stream.on_message(response.SerializeToString())
        self.assertEqual([task[0] for task in stream.backlog], [3, 1, 2])


class OutboxTest(unittest.TestCase):
    def test_only_the_plain_successes_at_the_front_are_packed(self):
        others = [(b"", make_failure("no")), (Packet(type="a/b"), None), (bytes(8 * KIB), None)]
        for other in others:
            outcomes = [
                (1, b"a", None, 5),
                (2, b"", None, 6),
                (3, *other, 3 << 30),
                (4, b"d", None, 8),
            ]
            outbox = Outbox()
            outbox.add(outcomes)
            self.assertEqual(send(outbox), (outcomes, 2))

    def test_messages_are_cut_and_all_unacknowledged_goes_again(self):
        outcomes = [(n, bytes(2 * KIB if n < 2000 else 0), None, n) for n in range(7000)]
        outbox, messages = Outbox(), []
        outbox.add(outcomes)
        while outbox.has_unsent:
            messages.append(send(outbox)[0])
        self.assertEqual([outcome for message in messages for outcome in message], outcomes)
        self.assertEqual(len(messages[0]), BATCH_BYTES // (2 * KIB) + 1)

        forgotten = outbox.acknowledge(len(messages[0]) + 1)
        self.assertEqual(forgotten, list(range(len(messages[0]))))
        outbox.rewind()
        again = []
        while outbox.has_unsent:
            again += send(outbox)[0]
        self.assertEqual(again, outcomes[len(forgotten) :])
        self.assertEqual(forgotten + outbox.acknowledge(len(again)), list(range(7000)))
        self.assertTrue(outbox.is_empty)
