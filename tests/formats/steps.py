"""What is asked of a coordinator on a sample, as data that is stored beside the sample.

A step is a JSON object with one of these:

  call    A method such as "QueueService/Get", to which it sends `requests` in `namespace`. With
          `batches`, it hangs up once it has that many. The answer lacks the fields in `ignore`.
  run     The arguments of a subcommand, which reads `stdin`. The answer is its stdout.
  start   The same, but it is left running.
"""

import base64
import importlib
from pathlib import Path

import grpc
from fixture import TIMEOUT_SECONDS, TowlineTest
from google.protobuf import json_format

SAMPLES = Path(__file__).absolute().parent


def find_method(name):
    """Returns the classes of a method's request and response."""
    service, method = name.split("/")
    module = importlib.import_module(f"towline.v1.{service.removesuffix('Service').lower()}_pb2")
    method = module.DESCRIPTOR.services_by_name[service].methods_by_name[method]
    return [message_class(side) for side in (method.input_type, method.output_type)]


def message_class(descriptor):
    module = importlib.import_module(f"towline.v1.{Path(descriptor.file.name).stem}_pb2")
    return getattr(module, descriptor.name)


def plain(message, ignore=()):
    """As JSON with every field, so that one which was absent can be told from one that is new."""

    def convert(value):
        if isinstance(value, bytes):
            return base64.b64encode(value).decode()
        return plain(value, ignore) if hasattr(value, "DESCRIPTOR") else value

    if message.DESCRIPTOR.name == "Timestamp":
        return message.ToMicroseconds()  # No more of it is stored.
    fields = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name in ignore:
            continue
        if hasattr(value, "keys"):
            fields[field.name] = sorted([key, value[key]] for key in value)
        elif hasattr(value, "append"):
            fields[field.name] = [convert(element) for element in value]
        elif field.message_type and not message.HasField(field.name):
            fields[field.name] = None
        else:
            fields[field.name] = convert(value)
    return fields


class StepTest(TowlineTest):
    """Its coordinator must run with --no-auth."""

    def open_call(self, method, requests, namespace="default"):
        """Returns the stream of responses. On the wire, every kind of call is a pair of streams."""
        request_class, response_class = find_method(method)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        channel = self.enterContext(grpc.insecure_channel(self.address, options))
        send = channel.stream_stream(
            f"/towline.v1.{method}", request_class.SerializeToString, response_class.FromString
        )
        return send(
            (json_format.ParseDict(request, request_class()) for request in requests),
            timeout=TIMEOUT_SECONDS,
            metadata=[("towline-namespace", namespace)],
        )

    def answer(self, step):
        if "start" in step:
            self.start(*step["start"])
            return None
        if "run" in step:
            # The folder is a part of a command, so it has to be one that every machine has.
            return self.towline(*step["run"], stdin=step.get("stdin", ""), cwd="/").out
        responses = self.open_call(step["call"], step["requests"], step.get("namespace", "default"))
        # How a stream is cut into responses is no part of the format.
        whole = find_method(step["call"])[1]()
        try:
            for response in responses:
                whole.MergeFrom(response)
                if "batches" in step and len(getattr(whole, "batches", ())) >= step["batches"]:
                    responses.cancel()
                    break
        except grpc.RpcError as error:
            return {"error": error.code().name}
        return plain(whole, step.get("ignore", ()))
