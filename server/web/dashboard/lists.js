// Workers, queues and topics.

import { h } from "./dom.js";
import { bytes, compact, count, span, words } from "./format.js";
import { ago, badge, bar, card, chips, empty, name, number, pager, table } from "./parts.js";
import { ask, rateOf } from "./session.js";

const WORKER_TONES = { active: "good", draining: "quiet", paused: "warn", disconnected: "bad" };

const rate = (row) => (row.rate > 0 ? `${compact(row.rate)}/s` : h("span.quiet", "–"));
const outOf = (part, whole) => [part, h("span.quiet", ` / ${whole}`)];

// Gives each row the `rate` at which `counter` grows.
async function askList(kind, parameters, counter) {
  const page = await ask(kind, parameters);
  const withRate = (row) => ({ ...row, rate: rateOf(`${kind} ${row.name}`, counter(row)) });
  return { rows: page[kind].map(withRate), next: page.next_page_token };
}

function listPage(title, load, columns, none) {
  return {
    load: ({ page }) => load({ page }),
    show: ({ rows, next }) =>
      card(title, null, rows.length > 0 ? table(columns, rows) : none(), pager(next)),
  };
}

export const askWorkers = (parameters) =>
  askList("workers", parameters, (worker) => Number(worker.succeeded) + Number(worker.failed));

export const noWorkers = () => empty("No worker is connected.", "towline worker --exec");

const busySlots = (worker) => Math.min(Number(worker.held), worker.slots);

function offerOf(worker) {
  const inUse = (key) => worker.resources_in_use[key] ?? 0;
  const labels = Object.entries(worker.labels).map(([key, value]) => `${key}=${value}`);
  const resources = Object.entries(worker.resources).map(([k, all]) => `${k} ${inUse(k)}/${all}`);
  return chips([...labels.sort(), ...resources.sort()]);
}

function handlersOf({ handlers }) {
  const more = handlers.length > 6 && h("span.quiet", `and ${handlers.length - 6} more`);
  return [chips(handlers.slice(0, 6)), more];
}

export const workerColumns = [
  ["Worker", "wide", (w) => [name(w.name), h("div.note.warn", w.state_detail)]],
  ["State", "", (w) => badge(words(w.state), WORKER_TONES[words(w.state)] ?? "quiet")],
  ["Load", "gauge", (w) => bar(w.slots, [busySlots(w), "busy"])],
  ["Slots", "number", (w) => outOf(busySlots(w), w.slots)],
  ["Rate", "number", rate],
];

export const workers = listPage(
  "Workers",
  askWorkers,
  [
    ...workerColumns,
    ["Held", "number", (w) => number(w.held)],
    ["Succeeded", "number", (w) => number(w.succeeded)],
    ["Failed", "number", (w) => number(w.failed, "bad")],
    ["Handlers", "wrap", handlersOf],
    ["Labels and resources", "wrap", offerOf],
    ["Joined", "number.quiet", (w) => ago(w.join_time)],
  ],
  noWorkers,
);

const nameAndDurability = (row) => [
  name(row.name),
  !row.options.durable && h("div.note.quiet", "not durable"),
];

function queueState(queue) {
  const left = Number(queue.waiting) + Number(queue.leased);
  if (queue.closed) return badge(left > 0 ? "closed" : "ended", "quiet");
  return queue.blocked_puts > 0 ? badge("full", "warn") : badge("open", "good");
}

// A queue is full when either of its limits is reached.
const fullness = ({ waiting, waiting_bytes, options }) =>
  Math.max(waiting / options.max_items, waiting_bytes / options.max_bytes);

export const queues = listPage(
  "Queues",
  (parameters) => askList("queues", parameters, (queue) => Number(queue.put)),
  [
    ["Queue", "wide", nameAndDurability],
    ["State", "", queueState],
    ["Depth", "gauge", (q) => bar(1, [fullness(q), fullness(q) >= 1 ? "warn" : "busy"])],
    ["Waiting", "number", (q) => outOf(count(q.waiting), count(q.options.max_items))],
    ["Size", "number", (q) => bytes(q.waiting_bytes)],
    ["Leased", "number", (q) => number(q.leased)],
    ["Consumers", "number", (q) => number(q.consumers)],
    ["Put", "number", (q) => number(q.put)],
    ["Rate", "number", rate],
    ["Dropped", "number", (q) => number(q.dropped, "warn")],
    ["Dead", "number", (q) => number(q.dead, "bad")],
  ],
  () => empty("There are no queues in this namespace.", "seq 10 | towline queue put numbers"),
);

export const topics = listPage(
  "Topics",
  (parameters) => askList("topics", parameters, (topic) => Number(topic.next_number)),
  [
    ["Topic", "wide", nameAndDurability],
    ["Events kept", "number", (t) => number(t.next_number - t.first_number)],
    ["Rate", "number", rate],
    ["Size", "number", (t) => outOf(bytes(t.bytes), bytes(t.options.max_bytes))],
    ["Kept for", "number", (t) => t.options.max_age && span(Number.parseFloat(t.options.max_age))],
    ["Subscribers", "number", (t) => number(t.subscriptions)],
  ],
  () => empty("There are no topics in this namespace.", "towline emit news hello"),
);
