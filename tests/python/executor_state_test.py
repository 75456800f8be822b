"""What a plain copy would get wrong: shared memory, mapped files, random generators and logging."""

import os
import sys

from support import PythonTest

PRELUDE = """
            import functools, os, towline
            import executor_tasks as tasks

            Pool = functools.partial(towline.Executor, address=os.environ.get("CLUSTER"))
"""

GENERATORS = """
            import random, numpy

            kinds = random.Random, numpy.random.RandomState, numpy.random.default_rng
"""


class Contract:
    def run_script(self, source):
        return self.finish(self.python(PRELUDE + source))

    def test_a_call_leaves_the_callers_shared_memory_alone(self):
        program = self.run_script("""
            from multiprocessing import resource_tracker
            from multiprocessing.shared_memory import SharedMemory

            def poke(name):
                attached = SharedMemory(name)
                attached.buf[0] += 1
                block.buf[1] += 1
                resource_tracker._resource_tracker._stop()  # It tidies up now, and not at exit.

            block = SharedMemory(create=True, size=2)
            with Pool(1) as pool:
                pool.submit(poke, block.name).result()
            assert list(block.buf) == [1, 1] and os.path.exists(f"/dev/shm/{block.name}")
            block.unlink()
            """)
        self.assertEqual(program.err, "")

    def test_processes_draw_different_numbers(self):
        self.run_script(
            GENERATORS
            + """
            class Sampler:
                def __init__(self, kind):
                    self.generator = kind(1)

            def start(given):
                global received
                received = given

            def closure(generator):
                return lambda _: generator.random()

            for kind in kinds:
                alone, sampler = kind(1), Sampler(kind)
                with Pool(2, None, start, [kind(1)], max_tasks_per_child=1) as pool:
                    stored, enclosed = pool.put(kind(1)), closure(kind(1))
                    every = lambda: (alone, sampler.generator, received, stored)
                    draw = lambda _: [generator.random() for generator in every()]
                    for column in zip(*pool.map(draw, range(3))):
                        assert len(set(column)) == 3, (kind, column)
                    assert len({pool.submit(enclosed, 0).result() for _ in range(2)}) == 2
            """
        )

    def test_generators_that_are_meant_for_one_call_stay_exact(self):
        self.run_script(
            GENERATORS
            + """
            listed = [kind(1) for kind in kinds]
            expected = [kind(1).random() for kind in kinds]
            with Pool(2, max_tasks_per_child=1) as pool:
                assert list(pool.map(lambda g: g.random(), listed)) == expected
                assert list(pool.map(lambda n: listed[n].random(), range(3))) == expected
                for _ in range(2):
                    fresh = random.Random(1)
                    assert pool.submit(lambda: fresh.random()).result() == expected[0]
            """
        )

    def test_a_closure_or_stored_object_for_each_call_keeps_its_numbers(self):
        self.run_script(
            GENERATORS
            + """
            def closure(generator):
                return lambda: generator.random()

            expected = [kind(1).random() for kind in kinds]
            with Pool(2) as pool:
                stored = [pool.put(kind(1)) for kind in kinds]
                assert list(pool.map(lambda f: f(), [closure(k(1)) for k in kinds])) == expected
                assert list(pool.map(lambda g: g.random(), stored)) == expected
            """
        )

    def test_a_thread_logs_while_its_process_is_idle(self):
        self.run_script("""
            import logging, logging.handlers, queue, threading

            records = queue.SimpleQueue()
            logging.root.addHandler(logging.handlers.QueueHandler(records))

            def chatter(path):
                tasks.wait_for(path)
                for number in range(1000):  # More than a pipe holds.
                    logging.warning("%d", number)

            def start(path):
                threading.Thread(target=chatter, args=[path]).start()

            with Pool(1) as pool:
                pool.submit(start, os.path.abspath("go")).result()
                open("go", "w").close()
                assert [int(records.get().msg) for _ in range(1000)] == list(range(1000))
            """)

    def test_log_records_reach_the_callers_handlers_before_the_result(self):
        program = self.run_script("""
            import logging, logging.handlers, threading

            kept = logging.handlers.BufferingHandler(1000)
            logging.root.addHandler(kept)
            log = logging.getLogger("job")
            log.setLevel(logging.INFO)

            def work():
                logging.warning("from the root")
                log.debug("detail")
                log.info("%s of %d", "one", 2, extra={"shape": (1, 2), "lock": threading.Lock()})
                try:
                    1 / 0
                except ZeroDivisionError:
                    log.exception("failed")

            def crowd():
                say = lambda letter: [log.info(letter * 50_000) for _ in range(10)]
                if not (child := os.fork()):
                    say("a")
                    os._exit(0)
                (thread := threading.Thread(target=say, args="b")).start()
                say("c")
                thread.join()
                os.waitpid(child, 0)

            with Pool(1) as pool:
                def records(*call):
                    kept.flush()
                    pool.submit(*call).exception()
                    return kept.buffer

                root, info, failed = records(work)
                assert (root.name, info.getMessage(), info.shape) == ("root", "one of 2", (1, 2))
                assert info.funcName == "work" and "lock" in info.lock
                assert "ZeroDivisionError" in kept.format(failed)
                log.setLevel(logging.DEBUG)
                assert records(work)[1].msg == "detail"
                log.setLevel(logging.NOTSET)
                assert len(records(work)) == 2
                log.setLevel(logging.INFO)
                said = sorted(record.msg for record in records(crowd))
                assert said == sorted(letter * 50_000 for letter in "abc" * 10)
                assert records(lambda: (log.info("last"), os._exit(1)))[0].msg == "last"
            """)
        self.assertEqual(program.err, "")

    def test_logging_that_the_initializer_sets_up_is_not_doubled(self):
        program = self.run_script("""
            import logging

            def start():
                handlers = [logging.StreamHandler(), logging.FileHandler(both)]
                logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=handlers)

            both = os.path.abspath("both")
            start()
            logging.root.addHandler(logging.FileHandler("ours"))
            with Pool(1, initializer=start) as pool:
                pool.submit(logging.info, "once").result()
            """)
        self.assertEqual(
            [program.err.split(), self.words("both"), self.words("ours")], [["once"]] * 3
        )

    def test_streams_that_are_replaced_or_closed(self):
        self.run_script("""
            import sys

            class Window:
                text = ""
                def write(self, text):
                    self.text += text

            class Tee(Window):
                def __getattr__(self, name):
                    return getattr(sys.__stdout__, name)

            for stream in Window(), Tee():
                sys.stdout = stream
                with Pool(1) as pool:
                    pool.submit(print, "hello").result()
                sys.stdout = sys.__stdout__
                assert stream.text == "hello\\n"

            os.closerange(0, 3)
            with Pool(1) as pool:
                assert list(pool.map(os.write, [1, 2], [b"a", b"b"])) == [1, 1]
            """)


class EmbeddedTest(Contract, PythonTest):
    def test_writes_to_a_mapped_array_reach_its_file(self):
        self.run_script("""
            import numpy
            from multiprocessing.shared_memory import SharedMemory

            table = numpy.memmap("odd \\udcff name", "f8", "w+", offset=5000, shape=(6, 4))
            block = SharedMemory(create=True, size=4)
            cells = numpy.ndarray(4, "u1", block.buf)

            def fill(target, value):
                target[...] = value

            def enclose(row):
                return lambda: fill(row, 3)

            with Pool(2) as pool:
                for future in [
                    pool.submit(lambda: (fill(table[0], 1), table.flush(), fill(cells[1:], 9))),
                    pool.submit(fill, table[1], 2),
                    pool.submit(enclose(table[2])),
                    pool.submit(fill, pool.put(table[3]), 4),
                    pool.submit(fill, numpy.asarray(table).T[::-2, 4], [5, 6]),
                    pool.submit(fill, numpy.memmap(table.filename, "f8", "c", 5000)[20:], 7),
                ]:
                    future.result()
                assert pool.submit(lambda: table[1]).result().tolist() == [2] * 4
                frozen = numpy.memmap(table.filename, mode="r")
                assert "read-only" in str(pool.submit(fill, frozen, 0).exception())
            rows = numpy.fromfile(table.filename, offset=5000).reshape(6, 4).tolist()
            assert rows == [[1] * 4, [2] * 4, [3] * 4, [4] * 4, [0, 6, 0, 5], [0] * 4], rows
            assert cells.tolist() == [0, 9, 9, 9]
            block.unlink()
            """)

    def test_an_array_whose_file_has_no_name_refuses_writes(self):
        self.run_script("""
            import multiprocessing, tempfile, numpy

            with Pool(1) as pool:
                for array in (
                    numpy.memmap(tempfile.TemporaryFile(), mode="w+", shape=4),
                    numpy.frombuffer(multiprocessing.RawArray("d", 4)),
                ):
                    array[:] = 1
                    assert pool.submit(lambda: array.sum()).result() == 4
                    assert "no name" in pool.submit(lambda: array.fill(2)).exception().__notes__[0]
            """)

    def test_a_block_that_a_call_makes_lasts_as_long_as_the_caller(self):
        program = self.run_script("""
            from multiprocessing.shared_memory import SharedMemory

            ours = SharedMemory(create=True, size=1)
            with Pool(1) as pool:
                name = pool.submit(lambda: SharedMemory(create=True, size=1).name).result()
                pool.submit(ours.unlink).result()
            assert os.path.exists(f"/dev/shm/{name}")
            print(name)
            """)
        self.until(lambda: not os.path.exists(f"/dev/shm/{program.out.strip()}"))
        self.assertIn("1 leaked shared_memory", program.err)

    def test_one_process_draws_what_the_script_would(self):
        self.run_script(
            GENERATORS
            + """
            for kind in kinds:
                generator, twin = kind(1), kind(1)
                holder = {"generator": generator, "turn": 0}
                draw = lambda _: [generator.random(), holder["generator"].random()]
                with Pool(1) as pool:
                    for holder["turn"] in range(2):
                        drawn = sum(pool.map(draw, range(2)), [])
                        assert drawn == [twin.random() for _ in range(4)], kind

            def replaced():
                with Pool(1, max_tasks_per_child=1) as pool:
                    return list(pool.map(draw, range(3)))

            assert replaced() == replaced()
            """
        )

    def test_a_temporary_folder_may_have_any_name(self):
        for name in "a b ", "50%41?c#d,e", "\udcff\udcfe", "é", "/".join(["long" * 50] * 4):
            (folder := self.home / name).mkdir(parents=True)
            source = "import towline; print(towline.Executor(1).submit(abs, -1).result())"
            self.assertEqual(self.finish(self.python(source, env={"TMPDIR": folder})).out, "1\n")
            self.assertEqual(os.listdir(folder), [])


class ClusterTest(Contract, PythonTest):
    def setUp(self):
        super().setUp()
        self.serve()
        self.env["CLUSTER"] = self.address
        # Two workers, which know nothing of each other's processes.
        for name in "ab":
            flags = ["--address", self.address, "--processes", 1, "--name", name]
            self.spawn([sys.executable, "-m", "towline.worker", "--pickle", *flags])
        self.until(lambda: len(self.workers()) == 2)  # Or a warning may say that calls wait.

    def test_a_mapped_array_can_be_read_and_refuses_writes(self):
        self.run_script("""
            import numpy

            table = numpy.memmap("table", mode="w+", shape=4)
            table[:] = 1
            with Pool() as pool:
                assert pool.submit(lambda: table.sum()).result() == 4
                for call in [lambda: table.fill(2)], [numpy.copyto, pool.put(table[1:]), 2]:
                    assert "on a cluster" in pool.submit(*call).exception().__notes__[0]
            """)
