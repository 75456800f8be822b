// A Towline client, which has its input lines shouted. docs/any-language.md explains it.

import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const protos = loadSync("towline/v1/coordinator.proto", {
  includeDirs: [fileURLToPath(new URL("../../proto", import.meta.url))],
  longs: String, // An index has 64 bits, which a Number does not hold.
  defaults: true,
});
const { CoordinatorService } = grpc.loadPackageDefinition(protos).towline.v1;

const { TOWLINE_ADDRESS, TOWLINE_TOKEN } = process.env;
const client = new CoordinatorService(TOWLINE_ADDRESS, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
metadata.set("authorization", `Bearer ${TOWLINE_TOKEN}`);

// Returns the earliest event that a topic has, or else waits for one.
async function firstEvent(topic) {
  const stream = client.subscribe({ topics: [topic], start: "START_EARLIEST" }, metadata);
  for await (const { batches } of stream) {
    if (batches.length === 0) continue;
    stream.cancel();
    return batches[0].events[0].data;
  }
}

console.error(`the first worker is in ${await firstEvent("shout.ready")}`);

const inputs = [];
for await (const line of createInterface({ input: process.stdin, crlfDelay: Infinity })) {
  inputs.push({ data: Buffer.from(line) });
}

for await (const { results } of client.map({ handler: "shout", inputs }, metadata)) {
  for (const { index, output, failure } of results) {
    if (failure) {
      console.error(`task ${index} failed: ${failure.message}`);
      process.exitCode = 1;
    } else {
      console.log(`${output?.data ?? ""}`);
    }
  }
}
client.close();
