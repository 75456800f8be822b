"""numpy's, Arrow's and pandas' values. Tests skip without the library that they need."""

import datetime
import decimal
import importlib.util
import io
import json
import re
import unittest

import numpy as np
import numpy.typing as npt
import pandas as pd
from fixture import TIMEOUT_SECONDS
from support import ClientTest, PythonTest

import towline
from towline import Packet, errors, from_packet, to_packet
from towline.middleware._values import convert, decode, encode
from towline.pipeline import END, Pipeline
from towline.v1.packet_pb2 import Arguments

HAS_ARROW = importlib.util.find_spec("pyarrow") is not None
if HAS_ARROW:
    import pyarrow as pa

needs_arrow = unittest.skipUnless(HAS_ARROW, "pyarrow is not installed")


def round_trip(value):
    return from_packet(to_packet(value), type(value))


class FormatsCase(PythonTest):
    def assert_refused(self, value, says):
        with self.assertRaisesRegex(TypeError, re.escape(says)):
            to_packet(value)


class ArrayTest(FormatsCase):
    def test_arrays_come_back_equal_and_writable(self):
        grid = np.arange(24.0).reshape(2, 3, 4)
        padded = np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True)
        wide = np.dtype([(f"field {n}", "u1") for n in range(1000)])
        for array in [
            *(grid, grid.T, grid[:, ::-2], grid[:0], np.broadcast_to(1, (2, 2)), np.array(np.nan)),
            *(np.array(["é", ""]), np.array(["2020-01-02", "NaT"], "M8[D]"), np.array([1j])),
            *(np.ones(2, padded), np.ones(2, wide), np.ones(2, ">i2")),
        ]:
            back = round_trip(array)
            self.assertEqual((back.dtype, back.shape), (array.dtype, array.shape))
            np.testing.assert_array_equal(back, array)
            self.assertTrue(back.flags.writeable and back.flags.aligned)

    def test_a_packet_is_a_npy_file(self):
        packet = to_packet(np.arange(3))
        self.assertEqual(packet.type, "application/x-npy")
        self.assertEqual(np.load(io.BytesIO(packet.data)).tolist(), [0, 1, 2])
        self.assertEqual(from_packet(packet, npt.NDArray[np.int64]).tolist(), [0, 1, 2])

    def test_scalars_keep_their_type_and_can_be_read_as_numbers(self):
        scalars = [np.float32(0.1), np.uint64(2**63), np.True_, np.timedelta64(3, "s")]
        for scalar in [*scalars, np.float64(0.1), np.str_("é")]:
            self.assertEqual(repr(round_trip(scalar)), repr(scalar))
            self.assertIs(type(round_trip(scalar)), type(scalar))
        for scalar, kind in (np.int8(3), int), (np.float32(0.5), float), (np.True_, bool):
            self.assertEqual(repr(from_packet(to_packet(scalar), kind)), repr(scalar.item()))

    def test_a_float64_is_a_float(self):
        self.assertEqual(to_packet(np.float64(0.5)), to_packet(0.5))
        self.assertEqual(to_packet({"loss": np.float64(0.5)}), to_packet({"loss": 0.5}))

    def test_what_would_change_is_refused(self):
        self.assert_refused(np.array([{}]), "holds Python objects")
        self.assert_refused(np.ma.array([1], mask=[True]), "a MaskedArray would arrive as a plain")
        self.assert_refused(np.zeros(1, np.dtype("f4", metadata={"unit": "m"})), "cannot describe")
        union = np.dtype({"names": ["a", "b"], "formats": ["u4", "u1"], "offsets": [0, 0]})
        self.assert_refused(np.zeros(1, union), "cannot describe")
        self.assert_refused([np.bytes_(b"a\0")], "would drop the zeros")
        self.assert_refused(pd.Series([1]), "Series has no codec")

    def test_a_wrong_packet_is_named_and_nothing_is_unpickled(self):
        pickled = io.BytesIO()
        np.save(pickled, np.array([{}]))
        for packet, kind, says in [
            (Packet(data=pickled.getvalue()), np.ndarray, "Object arrays cannot be loaded"),
            (Packet(data=to_packet(np.ones(9)).data[:-1]), np.ndarray, "expected an array in .npy"),
            (Packet(data=b"12"), np.ndarray, "expected an array in .npy"),
            (to_packet(np.float32(1.5)), int, "dtype float32"),
            (to_packet(np.ones(1)), float, "shape (1,)"),
            (to_packet(np.int8(1)), np.int64, "dtype int8"),
        ]:
            with self.assertRaisesRegex(errors.InvalidArgumentError, re.escape(says)):
                from_packet(packet, kind)

    def test_libraries_are_imported_only_for_their_values(self):
        (self.home / "packet").write_bytes(to_packet({"a": np.ones(2)}).SerializeToString())
        script = self.python("""
            import sys, towline, towline.middleware, towline.pipeline, towline.worker.worker
            def loaded():
                print(sorted({"numpy", "pandas", "pyarrow"} & set(sys.modules)))
            towline.from_packet(towline.to_packet({"a": [1.5]}), dict)
            loaded()
            packet = towline.Packet.FromString(open("packet", "rb").read())
            sys.modules["numpy"] = None
            try:
                towline.from_packet(packet, dict)
            except towline.TowlineError as error:
                print("needs a library" in str(error) and "numpy" in str(error))
            del sys.modules["numpy"]
            towline.from_packet(packet, dict)
            loaded()
        """)
        self.assertEqual(self.finish(script).out, "[]\nTrue\n['numpy']\n")

    def test_a_registered_codec_comes_first(self):
        script = self.python("""
            import numpy as np, towline
            towline.register_codec(np.ndarray, np.ndarray.tobytes, lambda p: np.frombuffer(p.data))
            packet = towline.to_packet(np.ones(1))
            print(len(packet.data), towline.from_packet(packet, np.ndarray))
            print(towline.from_packet(towline.to_packet([np.ones(1)]), list))
        """)
        self.assertEqual(self.finish(script).out, "8 [1.]\n[array([1.])]\n")


class NestedTest(FormatsCase):
    def test_parts_come_back_in_their_places(self):
        value = {"z": [None, np.arange(2), {"a/~1": np.float32(1), "": np.array(2)}], "0": "text"}
        self.assertEqual(repr(round_trip(value)), repr(value))
        self.assertEqual(repr(round_trip([value, 1])), repr([value, 1]))
        self.assertIs(type(round_trip(value)["z"][2]["a/~1"]), np.float32)

    def test_any_language_can_take_it_apart(self):
        packet = to_packet({"n": 1, "a/b": [np.arange(300)]})
        self.assertEqual(packet.type, "application/vnd.towline.nested")
        outline, part = Arguments.FromString(packet.data).positional
        self.assertEqual(json.loads(outline.data), {"n": 1, "a/b": [None]})
        self.assertEqual((part.type, part.metadata["path"]), ("application/x-npy", "/a~1b/0"))
        self.assertEqual(np.load(io.BytesIO(part.data)).tolist(), list(range(300)))

    def test_a_refusal_names_the_part(self):
        self.assert_refused({"a": [1, np.array([None])]}, "value['a'][1]: an array of dtype object")
        self.assert_refused({"a": (np.ones(1),)}, "value['a'] is a tuple")
        self.assert_refused({0: np.ones(1)}, "value has the key 0")

    def test_a_path_must_lead_to_a_null(self):
        packet = to_packet([np.ones(1), 5, None])
        for path in "", "0", "/1", "/3", "/-1", "/0/0":
            message = Arguments.FromString(packet.data)
            message.positional[1].metadata["path"] = path
            with self.assertRaisesRegex(errors.InvalidArgumentError, "is no valid"):
                from_packet(Packet(type=packet.type, data=message.SerializeToString()), list)

    def test_a_chain_tells_the_types(self):
        values = [np.ones(2), np.array(1), np.True_, np.timedelta64(3, "s"), {"a": np.ones(1)}]
        self.assertEqual(repr(decode(encode(values, "it"))), repr(values))
        self.assertEqual(convert(np.True_, bool, "it"), True)


def objects(*cells):
    return pd.Series(np.fromiter(cells, object, len(cells)), dtype=object)


@needs_arrow
class FrameTest(FormatsCase):
    def typed_frame(self):
        return pd.DataFrame(
            {
                "float": np.array([1, np.nan], "f4"),
                "int": [1, 2],
                "bool": [True, False],
                "text": ["a", None],
                "nullable": pd.array([1, None], "Int16"),
                "category": pd.Categorical(["b", None], ["b", "a"], ordered=True),
                "time": pd.to_datetime(["2020-01-01", None]),
                "zoned": pd.date_range("2020", periods=2, tz="Europe/Paris"),
                "span": pd.to_timedelta([1, 2], "s"),
                "period": pd.period_range("2020", periods=2, freq="M"),
                "interval": pd.interval_range(0, 2),
            }
        )

    def test_a_table_is_an_ipc_stream(self):
        table = pa.table({"a": [1, None], "b": [["x"], []]}, metadata={"k": "v"})
        packet = to_packet(table)
        self.assertEqual(packet.type, "application/vnd.apache.arrow.stream")
        self.assertEqual(pa.ipc.open_stream(packet.data).read_all(), table)
        self.assertTrue(round_trip(table).equals(table, check_metadata=True))
        self.assertEqual(list(from_packet(packet, pd.DataFrame)), ["a", "b"])
        with self.assertRaisesRegex(errors.InvalidArgumentError, "expected a table"):
            from_packet(Packet(data=packet.data[:-20]), pa.Table)

    def test_a_frame_without_columns_keeps_its_rows(self):
        self.assertEqual(round_trip(pd.DataFrame(index=range(2))).shape, (2, 0))

    def test_a_frame_can_be_edited_as_a_table(self):
        columns = {"tags": [["a"], [], ["b"]], "x": [0.5, np.nan, 1]}
        frame = pd.DataFrame(columns, index=pd.date_range("2020", periods=3))
        table = from_packet(to_packet(frame), pa.Table)
        for edited, expected in [
            (table.select([1, 2]), frame[["x"]]),
            (table.select([2, 1, 0]), frame[["x", "tags"]]),
            (table.take([2, 0, 1]), frame.iloc[[2, 0, 1]]),
        ]:
            pd.testing.assert_frame_equal(from_packet(to_packet(edited), pd.DataFrame), expected)

    def test_frames_come_back_equal(self):
        typed = self.typed_frame()
        for frame in [
            typed,
            typed.iloc[:0],
            typed.iloc[::-1],
            typed.set_index(["int", "text"]),
            typed.set_index("zoned").asfreq("D"),
            typed.set_index("period"),
            typed.groupby("int").agg({"float": ["min", "max"]}),
            typed.describe(include="number", exclude="timedelta"),
            pd.DataFrame(np.ones((2, 3))),
            pd.DataFrame(
                {
                    "gaps": objects("a", np.nan),
                    "none": objects("a", None),
                    "ints": objects(1, None),
                    "lists": objects([1, 2], []),
                    "arrays": objects(np.ones(2), np.ones(3)),
                    "dates": objects(datetime.date(2020, 1, 1), None),
                    "money": objects(decimal.Decimal("1.5"), None),
                }
            ),
        ]:
            with self.subTest(frame=frame):
                pd.testing.assert_frame_equal(round_trip(frame), frame, check_exact=True)
        self.assertTrue(round_trip(pd.DataFrame()).empty)

    def test_every_column_can_be_written_to(self):
        typed = self.typed_frame()
        for frame in typed, typed.iloc[:1], *(typed[[name]].iloc[:1] for name in typed):
            back = round_trip(frame)
            for place in range(frame.shape[1]):
                back.iloc[0, place] = frame.iloc[0, place]
            pd.testing.assert_frame_equal(back, frame)

    def test_a_new_process_reads_the_same_frame(self):
        frame = self.typed_frame().set_index("period")
        (self.home / "packet").write_bytes(to_packet([frame]).SerializeToString())
        script = self.python("""
            import towline
            packet = towline.Packet.FromString(open("packet", "rb").read())
            [frame] = towline.from_packet(packet, list)
            print(frame.index.dtype, *frame.dtypes)
        """)
        dtypes = " ".join(map(str, [frame.index.dtype, *frame.dtypes]))
        self.assertEqual(self.finish(script).out, dtypes + "\n")

    def test_what_would_change_is_refused(self):
        class Special(pd.DataFrame):
            pass

        noted = pd.DataFrame({"a": [1]})
        noted.attrs["size"] = (1, 2)
        for frame, says in [
            (pd.DataFrame({"a": objects(1, "x")}), "cannot hold this DataFrame"),
            (pd.DataFrame({"a": [1j]}), "cannot hold this DataFrame"),
            (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Duplicate column names"),
            (pd.DataFrame({"a": objects(1, 2.5)}), "the values in the column 'a'"),
            (pd.DataFrame({"a": objects((1, 2))}), "the values in the column 'a'"),
            (pd.DataFrame({"a": objects({"x": 1}, {"y": 2})}), "the values in the column 'a'"),
            (pd.DataFrame({"a": objects("x", None, np.nan)}), "one kind of gap"),
            (pd.DataFrame({"a": [1], 0: [2]}), "the names of its columns"),
            (pd.DataFrame({"a": [1]}, index=pd.MultiIndex.from_arrays([["x"]])), "its index"),
            (noted, "its attrs"),
            (Special({"a": [1]}), "a Special would arrive as a plain DataFrame"),
        ]:
            with self.subTest(says):
                self.assert_refused(frame, says)

    def test_a_frame_and_a_table_are_told_apart(self):
        frame = pd.DataFrame({"a": [1]})
        value = {"frame": frame, "table": pa.Table.from_pandas(frame)}
        for back in round_trip(value).values(), decode(encode([*value.values()], "it")):
            self.assertEqual(list(map(type, back)), [pd.DataFrame, pa.Table])


@unittest.skipIf(HAS_ARROW, "pyarrow is installed")
class WithoutArrowTest(FormatsCase):
    def test_a_frame_names_the_library_that_it_needs(self):
        self.assert_refused(pd.DataFrame({"a": [1]}), "No module named 'pyarrow'")


def scale(array: np.ndarray, factor: int = 2) -> dict:
    array *= factor
    return {"array": array, "sum": array.sum()}


def rows(batch: dict, task: towline.TaskContext):
    yield from batch["array"] + task.shared(np.ndarray)


def count(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.groupby("key").count()


class TravelTest(ClientTest):
    def setUp(self):
        super().setUp()
        self.enterContext(towline.Worker(scale, rows, count, address=self.address))

    def test_handlers_take_and_return_arrays_of_any_size(self):
        for size in 3, 100_000, 1_000_000:
            output = self.client.launch("scale", np.ones(size, "i4"), returns=dict)
            self.assertEqual((output["sum"], output["array"].shape), (2 * size, (size,)))
        results = self.client.map("scale", np.eye(2, dtype=int), np.array([3, 4]), returns=dict)
        self.assertEqual([result.value["array"].tolist() for result in results], [[3, 0], [0, 4]])

    def test_an_array_can_be_the_indices_and_a_frame_is_not_taken_for_its_columns(self):
        self.client.submit_many("g", "echo", [b"a", b"b"])[-1].result(TIMEOUT_SECONDS)
        for count in 0, 1, 2:
            self.assertEqual(len(self.client.wait_all("g", indices=np.arange(count))), count)
            self.assertEqual(len(self.client.get_tasks("g", np.arange(count))), count)
        self.client.enqueue("idle", "absent", [b""])
        self.assertEqual(self.client.cancel("idle", np.arange(1)), 1)
        self.assertEqual(self.client.retry("idle", np.arange(1), inputs=np.zeros(1)), 1)
        self.assertRaisesRegex(
            TypeError, "one table", self.client.map, "echo", pd.DataFrame({"a": [1]})
        )

    def test_a_repeated_submit_finds_its_task(self):
        value = {"a": np.float32(1), "b": np.ones(100_000)}
        futures = [self.client.submit("g", "echo", value, key="k") for _ in range(8)]
        self.assertEqual({future.accepted().index for future in futures}, {0})

    def test_generators_events_and_queues(self):
        batch, shared = {"array": np.eye(2)}, np.array([10, 20])
        with towline.Enqueuer(self.client, "rows", [batch], returns=np.ndarray) as loader:
            loader.start(shared=shared)
            self.assertEqual([item.value.tolist() for item in loader], [[11, 20], [10, 21]])
        large = np.arange(1_000_000)
        with self.client.subscribe("t", returns=np.ndarray) as events:
            self.client.publish("t", large)
            np.testing.assert_array_equal(events.get(TIMEOUT_SECONDS).value, large)
        for queue in self.client.open_queue("q"), towline.Queue.in_memory("q"):
            queue.put(large)
            with queue.consumer(returns=np.ndarray) as consumer:
                np.testing.assert_array_equal(consumer.get(TIMEOUT_SECONDS).value, large)

    def test_a_pipeline(self):
        queue, source, seen = self.client.open_queue("q"), iter(np.eye(2)), []
        pipeline = Pipeline()
        pipeline.add("make", lambda _: next(source, END), outputs=[queue])
        pipeline.add("see", lambda inputs: seen.append(inputs.value(0, np.ndarray)), inputs=[queue])
        pipeline.run()
        np.testing.assert_array_equal(seen, np.eye(2))

    def test_a_chain(self):
        source = """
            import numpy as np
            from towline.middleware import Node

            with Node.join("team", 2) as node:
                chain = node.chain
                if chain.node_id == 0:
                    chain.use(lambda _: chain.emit("weights", {"w": np.ones(1_000_000)}))
                chain.use(lambda _: print(chain.wait_for("weights").payload["w"].sum()))
                chain.use(lambda _: chain.barrier())
                chain.run(1)
        """
        for node in [self.python(source), self.python(source)]:
            self.assertEqual(self.finish(node).out, "1000000.0\n")

    @needs_arrow
    def test_handlers_take_and_return_frames(self):
        frame = pd.DataFrame({"key": ["a", "b"] * 200_000, "n": 1})
        output = self.client.launch("count", frame, returns=pd.DataFrame)
        pd.testing.assert_frame_equal(output, count(frame))
