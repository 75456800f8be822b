// A Towline worker with the handler `shout`. docs/any-language.md explains it.

import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const protos = loadSync(["towline/v1/coordinator.proto", "towline/v1/worker.proto"], {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String, // An id has 64 bits, which a Number does not hold.
  defaults: true,
});
const { CoordinatorService, WorkerService } = grpc.loadPackageDefinition(protos).towline.v1;

const { TOWLINE_ADDRESS, TOWLINE_TOKEN } = process.env;
const coordinator = new CoordinatorService(TOWLINE_ADDRESS, grpc.credentials.createInsecure());
const workers = new WorkerService(TOWLINE_ADDRESS, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
metadata.set("authorization", `Bearer ${TOWLINE_TOKEN}`);

function shout(text) {
  if (text === "") throw new Error("there is nothing to shout");
  return text.toUpperCase();
}

function run({ attemptId, input }) {
  try {
    return { attemptId, output: { data: Buffer.from(shout(input?.data.toString() ?? "")) } };
  } catch (error) {
    return { attemptId, failure: { message: error.message, stackTrace: error.stack } };
  }
}

// Serves one stream, until the coordinator drains this worker.
async function work() {
  const greeting = { topic: "shout.ready", events: [{ data: Buffer.from("Node.js") }] };
  await promisify(coordinator.publish).call(coordinator, greeting, metadata);

  const stream = workers.work(metadata);
  stream.write({ hello: { handlers: ["shout"], slots: 64 } });
  for await (const { batches, drain } of stream) {
    stream.write({ outcomes: batches.flatMap((batch) => batch.tasks.map(run)), goodbye: drain });
    if (drain) stream.end();
  }
}

while (true) {
  try {
    await work();
    break;
  } catch (error) {
    if (error.code !== grpc.status.UNAVAILABLE) throw error;
    console.error(`trying again: ${error.message}`);
    await sleep(1000);
  }
}
