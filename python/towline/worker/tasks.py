"""Tasks as they come from the coordinator, and their outcomes."""

from __future__ import annotations

import itertools

from towline._base.packs import read_pack
from towline.codec import Packet, Payload, Prepared
from towline.v1 import task_pb2, worker_pb2
from towline.worker import gpus


class Origins:
    """Which tasks the attempts of a batch are of. It outlives them, and keeps no input alive."""

    def __init__(self, batch: worker_pb2.Batch) -> None:
        self._group_id = batch.group_id
        packed = batch.packed_tasks
        self._index_offset = packed.first_index - packed.first_attempt_id
        self._listed = {
            task.attempt_id: (task.index, task.generation, task.earlier_attempts)
            for task in batch.tasks
        }

    def claim(self, attempt_id: int) -> worker_pb2.Claim:
        index, generation, earlier = self._listed.get(
            attempt_id, (attempt_id + self._index_offset, 0, 0)
        )
        return worker_pb2.Claim(
            attempt_id=attempt_id,
            group_id=self._group_id,
            index=index,
            generation=generation,
            earlier_attempts=earlier,
        )


class Delivery:
    """What the tasks of a batch have in common."""

    def __init__(self, batch: worker_pb2.Batch, shared: Packet | None) -> None:
        self.batch = batch
        self.shared = shared
        self.origins = Origins(batch)
        self.group_id = batch.group_id
        self.handler = batch.handler
        self.pinned = batch.pinned
        self.holds_gpus = bool(batch.resources.get(gpus.RESOURCE))
        self.timeout = batch.timeout.ToNanoseconds() / 1e9 if batch.HasField("timeout") else 0.0

    def unpack(self) -> list[Task]:
        tasks: list[Task] = []
        if self.batch.HasField("packed_tasks"):
            packed = self.batch.packed_tasks
            ids = itertools.count(packed.first_attempt_id)
            tasks += zip(ids, itertools.repeat(self), read_pack(packed.inputs))
        tasks += [(task.attempt_id, self, task.input) for task in self.batch.tasks]
        return tasks


# Tuples, because there is one of each for every task. Both begin with the attempt's id.
Task = tuple[int, Delivery, Payload]
Outcome = tuple[int, Prepared, task_pb2.Failure | None, int]  # The last is its nanoseconds.
