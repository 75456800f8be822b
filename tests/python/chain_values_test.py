"""What a value of a context or an event is once it has left its process."""

import array
import fractions
import http
import typing

from support import PythonTest

import towline
from towline import Packet
from towline.middleware._values import convert, decode, encode


class Point(typing.NamedTuple):
    x: int
    y: int


def write_point(point):
    return Packet(data=bytes(point), type="point", metadata={"unit": "mm"})


def read_point(packet):
    assert dict(packet.metadata) == {"unit": "mm"}
    return Point(*packet.data)


towline.register_codec(Point, write_point, read_point)
towline.register_codec(array.array, array.array.tobytes, lambda p: array.array("d", p.data))

NODE = """
    import array, towline
    from towline.middleware import Node

    towline.register_codec(array.array, array.array.tobytes, lambda p: array.array("d", p.data))
    with Node.join("team", 2) as node:
        chain = node.chain
        if chain.node_id == 0:
            chain.use(lambda _: chain.emit("weights", array.array("d", [0.5])))
        chain.use(lambda _: print(chain.wait_for("weights").payload))
        chain.use(lambda _: chain.barrier())
        chain.run(1)
"""


class ValuesTest(PythonTest):
    def test_a_registered_type_is_the_same_on_every_node(self):
        self.serve()
        for node in [self.python(NODE), self.python(NODE)]:
            self.assertEqual(self.finish(node).out, "array('d', [0.5])\n")

    def test_values_come_back_with_their_types(self):
        values = [array.array("d", [1]), Point(1, 2), Packet(data=b"x"), b"x", float("inf")]
        for value in [*values, values]:
            self.assertEqual(repr(decode(encode(value, "it"))), repr(value))

    def test_a_type_that_is_not_registered_here_stays_a_packet(self):
        packet = encode(array.array("d", [1]), "it")
        packet.metadata["python"] = "elsewhere.Vector"
        self.assertEqual(encode(decode(packet), "it"), packet)
        self.assertEqual(convert(decode(packet), array.array, "it"), array.array("d", [1]))

    def test_what_would_change_is_refused(self):
        for value in [{0: 1}, [{"a": (1,)}], http.HTTPStatus.OK, fractions.Fraction(1, 3)]:
            with self.assertRaisesRegex(TypeError, "it cannot leave this process"):
                encode(value, "it")
