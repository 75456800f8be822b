"""The parts that need no coordinator: the package, the codec and the endpoint."""

import collections
import enum
import http
import os
import pickle
import re

from support import PythonTest

import towline
from towline import Packet, errors, from_packet, to_packet
from towline._net.endpoint import Endpoint
from towline.v1.packet_pb2 import Arguments, BlobRef
from towline.v1.task_pb2 import Failure, TaskRef


class PackageTest(PythonTest):
    def test_importing_loads_nothing_heavy(self):
        source = "import sys, towline; print({'grpc', 'google.protobuf'} & set(sys.modules))"
        self.assertEqual(self.finish(self.python(source)).out, "set()\n")

    def test_every_public_name_is_there(self):
        for name in towline.__all__:
            self.assertEqual(getattr(towline, name).__name__, name)
        self.assertFalse(hasattr(towline, "nothing"))

    def test_errors_survive_pickling(self):
        error = pickle.loads(pickle.dumps(errors.TaskError(Failure(message="no", worker="w"))))
        self.assertEqual(str(error), "no (on worker w)")
        self.assertIsInstance(errors.from_status(4, "late"), TimeoutError)


class CodecTest(PythonTest):
    def test_values_come_back(self):
        values = [b"\0\xff", "", "grüß", -7, 2**70, 0.1, True, {"a": [1]}, [], TaskRef(index=3)]
        for value in values:
            self.assertEqual(from_packet(to_packet(value), type(value)), value)
        pair = (1, ("a", b"b"))
        self.assertEqual(from_packet(to_packet(pair), tuple[int, tuple[str, bytes]]), pair)
        self.assertEqual(from_packet(to_packet((1, 2)), tuple[int, ...]), (1, 2))

    def test_packets_are_those_of_cpp(self):
        self.assertEqual(to_packet("é"), Packet(data=b"\xc3\xa9"))
        self.assertEqual(to_packet(-12), Packet(data=b"-12"))
        url = "type.googleapis.com/towline.v1.TaskRef"
        self.assertEqual(to_packet(TaskRef(index=1)), Packet(data=b"\x10\x01", type=url))
        self.assertEqual(
            from_packet(towline.pack_arguments(1, x="a"), Arguments),
            Arguments(positional=[Packet(data=b"1")], named={"x": Packet(data=b"a")}),
        )

    def test_a_wrong_packet_says_what_it_holds(self):
        for packet, kind, says in [
            (Packet(data=b"x"), int, "a decimal integer, but the packet holds b'x'"),
            (Packet(data=b"\xff"), str, "UTF-8"),
            (Packet(data=b"[]"), dict, "a dict in JSON"),
            (Packet(data=b"\xff"), TaskRef, "not a valid towline.v1.TaskRef"),
            (to_packet(Failure()), TaskRef, "type is type.googleapis.com/towline.v1.Failure"),
            (to_packet((1,)), tuple[int, int], "expected 2 arguments, but got 1"),
            (Packet(blob=BlobRef()), bytes, "in a blob"),
        ]:
            with self.assertRaisesRegex(errors.InvalidArgumentError, says):
                from_packet(packet, kind)

    def test_what_json_would_change_is_refused(self):
        class Metres(float):
            pass

        towline.register_codec(Metres, lambda m: b"%f" % m, lambda p: Metres(p.data))
        colour = enum.StrEnum("Colour", ["red"])
        for value, says in [
            ({0: 1}, "value has the key 0; use str keys"),
            ({"1": "a", 1: "b"}, "value has the key 1;"),
            ([{"a": [0, {None: 1}]}], "value[0]['a'][1] has the key None"),
            (collections.Counter([True]), "value has the key True"),
            ({"a": collections.OrderedDict({0.5: 1})}, "value['a'] has the key 0.5"),
            ({colour.red: 1}, "value has the key <Colour.red"),
            ({"size": (640, 480)}, "value['size'] is a tuple; use a list"),
            ([http.HTTPStatus.OK], "value[0] is a HTTPStatus"),
            ([Metres(1)], "value[0] is a Metres"),
            ((1, {2: 3}), "value has the key 2"),
        ]:
            with self.assertRaisesRegex(TypeError, re.escape(says)):
                to_packet(value)

    def test_what_json_keeps_equal_is_carried(self):
        class Loss(float):
            pass

        value = {"a": collections.defaultdict(list, b=[None, True, 2**70, Loss(0.5), "\udc80"])}
        self.assertEqual(from_packet(to_packet(value), dict), value)

    def test_a_type_of_the_users(self):
        class Celsius:
            def __init__(self, degrees):
                self.degrees = degrees

        with self.assertRaisesRegex(TypeError, "Celsius has no codec"):
            to_packet(Celsius(3))
        towline.register_codec(Celsius, lambda c: b"%d" % c.degrees, lambda p: Celsius(int(p.data)))
        self.assertEqual(from_packet(to_packet(Celsius(3)), Celsius).degrees, 3)


class EndpointTest(PythonTest):
    def test_addresses(self):
        self.assertEqual(Endpoint.resolve().address, "127.0.0.1:7420")
        os.environ["TOWLINE_ADDRESS"] = "a:1, unix:/b"
        self.assertEqual(Endpoint.resolve().address, "a:1,unix:/b")
        for address in ["host", ":1", "a:0", "a:65536", "http://a:1", "unix:", "a:1,"]:
            with self.assertRaisesRegex(ValueError, "neither HOST:PORT nor unix:PATH"):
                Endpoint.resolve(address)
        with self.assertRaisesRegex(ValueError, "a namespace is"):
            Endpoint.resolve(namespace="a b")

    def test_the_nearest_token_wins(self):
        self.assertEqual(Endpoint.resolve().find_token(), "")
        default = self.home / ".config/towline/token"
        default.parent.mkdir(parents=True)
        default.write_bytes(b"\xef\xbb\xbfdefault\r\n")
        self.assertEqual(Endpoint.resolve().find_token(), "default")
        os.environ["TOWLINE_TOKEN"] = "variable"
        self.assertEqual(Endpoint.resolve().find_token(), "variable")
        os.environ["TOWLINE_TOKEN_FILE"] = str(self.home / "missing")
        with self.assertRaisesRegex(errors.NotFoundError, "token file .*missing"):
            Endpoint.resolve().find_token()
        self.assertEqual(Endpoint.resolve(token_file=default).find_token(), "default")
        with self.assertRaisesRegex(ValueError, "must hold one token"):
            Endpoint.resolve(token="two words").find_token()
