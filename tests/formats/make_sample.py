"""Adds a sample of what today's binary stores: `tests/formats/make_sample.sh NAME`.

A coordinator is given work that leaves every kind of record, and its folder is copied. Then it is
asked about all of that work, and finishes it. Its answers come from its memory, and are what later
releases must make of the copy.

The coordinator's clock is ten years slow, so that whatever could expire in a sample already has.
"""

import base64
import contextlib
import hashlib
import json
import os
import queue
import re
import shutil
import sqlite3
import subprocess

from postgres import Postgres, programs
from steps import SAMPLES, StepTest

CENTURY = f"{100 * 365 * 86400}s"
HOUR = "3600s"
KEPT = {"keep": CENTURY}
MAP = ["map", "--group", "lines", "--keep", "36500d", "--", "echo", "{#}:{}"]

# Fields that a restart may change, and those that tell of what happens after it.
PASSING = ["waiting_reasons", "stalled", "dispatch_time", "cursor", "subscriptions", "consumers"]
LATER = ["message", "finish_time"]

# libfaketime hangs with the binary's allocator.
SLOW_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec* time) {
  const int result = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec -= 3653 * 86400;
  return result;
}
"""


def data(text):
    return base64.b64encode(text if isinstance(text, bytes) else text.encode()).decode()


def packets(*texts):
    return [{"data": data(text)} for text in texts]


RICH = {
    "data": data(bytes(range(250, 256))),
    "type": "image/png",
    "metadata": {"camera": "left", "größe": "6"},
    "timestamp": "2001-02-03T04:05:06.789Z",
}


class MakeSample(StepTest):
    def call(self, method, request, **options):
        """Makes a call that is not stored, and must succeed."""
        answer = self.answer(self.step(method, request, **options))
        self.assertNotIn("error", answer, (method, request))
        return answer

    @staticmethod
    def step(method, request, ignore=(), **options):
        method = method if "/" in method else f"CoordinatorService/{method}"
        return {"call": method, "requests": [request], "ignore": [*PASSING, *ignore], **options}

    def ask(self, method, request, **options):
        """Adds a step."""
        self.steps.append(self.step(method, request, **options))

    def repeatable(self, method, request, **options):
        """Makes a call now, and again in a step, where it must be known for a repeat."""
        self.repeats.append(self.step(method, request, **options))
        return self.call(method, request, **options)

    def submit(self, group, inputs, handler="echo", **request):
        """Returns the group's id."""
        group = {"name": group} if isinstance(group, str) else group
        self.groups[json.dumps(group)] = group
        request |= {"group": group, "group_options": KEPT, "handler": handler, "inputs": inputs}
        call = (
            self.repeatable if {"first_index", "keys", "request_id"} & set(request) else self.call
        )
        return call("Submit", request)["group_id"]

    def blob(self, content):
        """Returns a packet that names it."""
        blob = {"sha256": data(hashlib.sha256(content).digest()), "size_bytes": len(content)}
        self.call(
            "BlobService/WriteBlob", {"upload_id": "u", "data": data(content), "finish": blob}
        )
        self.ask("BlobService/ReadBlob", {"blob": blob})
        return {"blob": blob}

    def serve_in_the_past(self, *flags):
        library = self.home / "slow_clock.so"
        compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
        self.finish(self.spawn(compiler, stdin=SLOW_CLOCK))
        env = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
        self.serve("--no-auth", *flags, env=env)

    def forget_a_topic(self):
        self.serve_in_the_past("--max-topics", 1)
        for topic, events in [("forgotten", "abc"), ("deleted", "a")]:
            self.call("Publish", {"topic": topic, "events": packets(*events)})
            self.call("DeleteTopic", {"topic": topic})
        self.server.destroy()

    def let_a_group_expire(self):
        brief = {"group": {"name": "expired"}}
        task = {"handler": "absent", "inputs": packets("gone")}
        self.call("Submit", brief | task | {"group_options": {"keep": "0.001s"}})
        self.call("Cancel", brief)
        self.until(lambda: "error" in self.answer(self.step("GetGroup", brief)))
        self.ask("GetGroup", brief)
        self.ask("Submit", brief | task, ignore=["group_id"])

    def finish_some_tasks(self):
        worker = self.worker("first")
        self.answer({"run": MAP, "stdin": "a\nb\n"})
        done = self.submit("done", [*packets("", "plain"), RICH], first_index=0, shared=RICH)
        self.submit("done", packets("keyed"), keys=[data("key")], seal=True)
        self.submit("corrected", packets("wrong", "left"), "absent", request_id="submit")
        self.call("WaitAll", {"group": {"id": done}})
        command = ["submit", "--group", "failed", "--keep", "36500d", "--retries", "1", "--"]
        self.answer({"run": [*command, "sh", "-c", "echo broken >&2; exit 3"]})
        failed = self.call("WaitAll", {"group": {"name": "failed"}})["results"]
        self.assertEqual(failed[0]["failure"]["attempts"], 2)
        cause = {"group_id": self.group("failed")["id"], "index": 0}
        self.submit("failed", packets("never"), dependencies=[cause])
        released = self.submit("released", packets("still needed"))
        self.call("WaitAll", {"group": {"id": released}})
        worker.terminate()
        self.finish(worker)

        needs = [{"group_id": group, "index": 0} for group in (done, released)]
        self.submit("waiting", packets("after"), dependencies=needs)
        self.call("Release", {"group": self.groups.pop(json.dumps({"name": "released"}))})

    def leave_tasks_unfinished(self):
        self.answer({"run": [MAP[0], "--detach", *MAP[1:]], "stdin": "a\nb\nc\n"})
        options = {"retries": 2, "timeout": HOUR, "priority": -3, "required_labels": {"era": "new"}}
        self.submit("waiting", [RICH, self.blob(b"an input")], options=options)
        self.submit({"token": "anonymous"}, packets("unnamed"), first_index=0)

        command = ["submit", "--group", "waiting", "--env", "KEY=a secret", "--", "printenv", "KEY"]
        self.answer({"run": command})

        self.submit("corrected", packets("stale"))
        corrected = {"group": {"name": "corrected"}}
        self.repeatable("Cancel", corrected | {"request_id": "cancel"})
        correction = {"inputs": [self.blob(b"a correction")], "shared": RICH, "note": data("note")}
        correction |= {"indices": [2], "options": {"retries": 1}, "request_id": "retry"}
        self.repeatable("Retry", corrected | correction)

        elsewhere = {"group": {"name": "done"}, "group_options": KEPT, "handler": "absent"}
        self.call("Submit", elsewhere | {"inputs": packets("other")}, namespace="other")
        self.ask("GetGroup", {"group": {"name": "done"}}, namespace="other")

        volatile = {"group": {"name": "volatile"}, "group_options": {"durable": False}}
        self.call("Submit", volatile | {"handler": "absent", "inputs": packets("spilled")})

    def leave_a_worker_running(self):
        """Returns what it says when it comes back: the end of a generator that has a child."""
        self.call("QueueService/OpenQueue", {"queue": "yielded", "options": KEPT | {"writers": 1}})
        self.submit("running", packets("returns a blob"), "scripted")
        capabilities = {"adoption_grace": HOUR, "blobs": True}
        hello = {"name": "away", "handlers": ["scripted"], "incarnation": 7}
        hello["capabilities"] = capabilities
        requests = queue.SimpleQueue()
        self.addCleanup(requests.put, None)
        requests.put({"hello": hello})
        stream = self.open_call("WorkerService/Work", iter(requests.get, None))
        attempts = (response.batches[0].tasks[0] for response in stream if response.batches)

        outcome = {"output": self.blob(b"an output"), "run_time": "1.5s"}
        requests.put({"outcomes": [outcome | {"attempt_id": next(attempts).attempt_id}]})
        generator = {"yield_to": {"queue": "yielded"}}
        group = self.submit("running", packets("generator"), "scripted", options=generator)
        attempt = {"attempt_id": next(attempts).attempt_id}
        task = {"group_id": group, "index": 1}
        put = {"queue": "yielded", "items": packets("one"), "task": task, "first_sequence": 1}
        self.repeatable("QueueService/Put", put)
        self.submit({"parent": task}, packets("child"), "absent", first_index=0)
        self.submit("running", packets("pinned"), "scripted", workers=[{"name": "away"}])
        stream.cancel()
        self.until(lambda: self.workers()["away"]["state"] == "disconnected")
        return {
            "hello": hello | {"claims": [attempt | task], "earlier_streams": 1},
            "outcomes": [attempt | {"output": packets("adopted")[0]}],
            "goodbye": True,
        }

    def fill_topics(self):
        options = {"max_age": CENTURY, "max_events": 4}
        self.call("Publish", {"topic": "log", "events": packets("dropped"), "options": options})
        events = {"events": [*packets("", "two"), RICH], "publisher": "p", "first_sequence": 5}
        self.repeatable("Publish", {"topic": "log"} | events)
        self.call("Publish", {"topic": "log", "events": [self.blob(b"an event")]})
        latest = {"topic": "latest", "options": {"keep_latest": True}}
        self.call("Publish", latest | {"events": packets("old", "new")})
        self.ask("Subscribe", {"topics": ["l*"], "start": "START_EARLIEST"}, batches=3)
        for topic in ("log", "forgotten"):
            self.ask("Publish", {"topic": topic, "events": packets("next")}, ignore=["position"])

    def fill_a_queue(self):
        name = {"queue": "items"}
        options = KEPT | {"max_items": 9, "max_losses": 7, "writers": 2}
        self.call("QueueService/OpenQueue", name | {"options": options})
        items = {"items": [*packets("acknowledged", "lost once"), RICH], "producer": "p"}
        self.repeatable("QueueService/Put", name | items | {"first_sequence": 1})
        self.call("QueueService/Put", name | {"items": [self.blob(b"an item")]})
        first = self.call("QueueService/Get", name)["batches"][0]["first_number"]
        self.call("QueueService/Ack", name | {"items": [{"first": first, "count": 1}]})
        self.call("QueueService/Get", name | {"consumer": {"name": "c", "lease": "0.001s"}})
        self.until(lambda: not self.call("QueueService/GetQueue", name)["queue"]["leased"])
        failure = {"reason": "FAILURE_REASON_ERROR", "message": "the writer failed"}
        self.call("QueueService/CloseQueue", name | {"writer": "w", "failure": failure})
        self.ask("QueueService/ListQueues", {})
        for _ in range(4):
            self.ask("QueueService/Get", name | {"consumer": {"lease": HOUR}})
        self.ask("QueueService/CloseQueue", name | {"writer": "w"})
        self.ask("QueueService/GetQueue", name)

    def start_a_team(self):
        node = {"team": "crew", "size": 2, "grace": HOUR, "recovery": HOUR, "labels": ["l"]}
        for role in ("actor", "learner"):
            node |= {"incarnation": role, "role": role}
            team = {"team_id": self.call("TeamService/JoinTeam", node, batches=0)["team"]["id"]}
        self.call("TeamService/LeaveTeam", team | {"incarnation": "actor"})
        self.call("TeamService/Barrier", team | {"incarnation": "learner", "number": 1})
        self.ask("TeamService/JoinTeam", node | team, batches=0)

    def ask_about_groups(self):
        for group in ({"group": group} for group in self.groups.values()):
            self.ask("GetGroup", group)
            # One at a time, since an answer may stop at any task whose input is not in memory.
            for index in range(self.call("GetGroup", group)["group"]["counts"]["total"]):
                self.ask("GetTasks", group | {"indices": [index], "with_input": True})
            finished = {"only_finished": True, "with_execution": True, "order": "ORDER_COMPLETION"}
            self.ask("WaitAll", group | finished)
        self.ask("GetGroup", {"group": {"name": "released"}})
        conflict = {"group": {"name": "done"}, "handler": "echo", "inputs": packets("other")}
        self.ask("Submit", conflict | {"first_index": 0})

    def finish_the_work(self, comeback):
        self.steps.append(
            {"call": "WorkerService/Work", "requests": [comeback], "ignore": ["acknowledged"]}
        )
        self.steps.append({"start": ["worker", "--exec", "--name", "last", "--label", "era=new"]})
        self.steps.append({"run": MAP, "stdin": "c\nb\nd\na\n"})
        for group in self.groups.values():
            if "parent" not in group:
                self.ask("WaitAll", {"group": group}, ignore=LATER)
            self.ask("GetGroup", {"group": group}, ignore=LATER)
        self.ask("QueueService/Get", {"queue": "yielded"})

    def copy_folder(self, target):
        for folder in ("blobs", "secrets"):
            shutil.copytree(self.home / "data" / folder, target / folder)
        with (
            contextlib.closing(sqlite3.connect(self.home / "data/towline.db")) as source,
            contextlib.closing(sqlite3.connect(target / "towline.db")) as copy,
        ):
            source.backup(copy)

    def dump_for_postgres(self, folder):
        shutil.copytree(folder, self.home / "moved")
        with Postgres() as postgres:
            self.towline("migrate", "--data", "moved", "--store", postgres.url, local=True)
            postgres.sql("UPDATE towline_lease SET name = 'the sample', expires = '-infinity'")
            argv = [programs() / "pg_dump", "--no-owner", "--no-privileges", postgres.url]
            dump = subprocess.check_output(argv, text=True)
        # Comments, and what only some versions of psql know.
        return re.sub(r"^(--.*|\\(un)?restrict .*|)\n", "", dump, flags=re.MULTILINE)

    def test_make(self):
        target = SAMPLES / os.environ["SAMPLE"]
        self.assertFalse(target.exists(), "a stored sample never changes; give a new name")
        self.steps, self.repeats, self.groups = [], [], {}

        self.forget_a_topic()
        self.serve_in_the_past("--cache-mib", 0)
        self.let_a_group_expire()
        self.finish_some_tasks()
        self.leave_tasks_unfinished()
        comeback = self.leave_a_worker_running()
        self.fill_topics()
        self.fill_a_queue()
        self.start_a_team()
        sample = self.home / "sample"
        self.copy_folder(sample / "data")

        self.steps[:0] = self.repeats
        self.ask_about_groups()
        self.finish_the_work(comeback)
        answered = (step | {"answer": self.answer(step)} for step in self.steps)
        (sample / "steps.jsonl").write_text("".join(json.dumps(step) + "\n" for step in answered))
        (sample / "postgres.sql").write_text(self.dump_for_postgres(sample / "data"))
        shutil.copytree(sample, target)
