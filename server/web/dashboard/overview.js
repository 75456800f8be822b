// The first page: how the namespace is doing as a whole.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import { compact, count, duration, plural } from "./format.js";
import { askGroups, groupTable, noGroups } from "./groups.js";
import { askWorkers, noWorkers, workerColumns } from "./lists.js";
import { card, choices, empty, name, number, table, tile } from "./parts.js";
import { ask, link } from "./session.js";

const ROWS = 8;

const sum = (rows, key) => rows.reduce((total, row) => total + row[key], 0);
const isUsed = (handler) => handler.waiting + handler.running + handler.succeeded + handler.failed;
const mean = (seconds) => (seconds === null ? h("span.quiet", "–") : duration(seconds));

function tiles({ handlers, lately, workers, active_workers, slots, busy_slots }) {
  const total = (key) => sum(handlers, key);
  const unserved = sum(
    handlers.filter((handler) => handler.slots === 0),
    "waiting",
  );
  const away = workers - active_workers;
  return h(
    "div.tiles",
    tile(
      "Throughput",
      [compact(lately.succeeded + lately.failed), h("small", " tasks/s")],
      `${count(total("succeeded"))} succeeded`,
    ),
    tile(
      "Waiting",
      count(total("waiting")),
      unserved > 0 ? h("span.warn", `${count(unserved)} without a worker`) : "in the backlog",
    ),
    tile(
      "Running",
      count(total("running")),
      `${count(busy_slots)} of ${plural(slots, "slot")} busy`,
    ),
    tile(
      "Failed",
      count(total("failed")),
      `${count(total("retries"))} retried`,
      total("failed") > 0 ? "bad" : "plain",
    ),
    tile("Workers", count(workers), away > 0 ? `${count(away)} not active` : "connected"),
  );
}

function handlerTable(handlers) {
  if (handlers.length === 0) return empty("No task has come since the coordinator began to serve.");
  return table(
    [
      ["Handler", "wide", (row) => name(row.name)],
      ["Waiting", "number", (row) => number(row.waiting, row.slots === 0 ? "warn" : "plain")],
      ["Slots", "number", (row) => number(row.slots)],
      ["Succeeded", "number", (row) => number(row.succeeded)],
      ["Failed", "number", (row) => number(row.failed, "bad")],
      ["Mean run", "number", (row) => mean(row.mean_run_seconds)],
    ],
    handlers.toSorted((a, b) => (b.waiting + b.running > 0) - (a.waiting + a.running > 0)),
  );
}

export const overview = {
  async load({ span }) {
    const [figures, { groups }, { rows }] = await Promise.all([
      ask("overview", { span }),
      askGroups({ size: ROWS }),
      askWorkers({ size: ROWS }),
    ]);
    return { figures, groups, workers: rows };
  },

  show({ figures, groups, workers }, { span }) {
    const draw = (...series) => chart(figures.history, Number(span || 300), series);
    const all = (view) => h("a", { href: link(view) }, `All ${view} →`);
    return [
      figures.uncounted_handlers > 0 &&
        h("p.banner", "There are too many handlers to count each, so these totals may be too low."),
      tiles(figures),
      h(
        "div.charts",
        card(
          "Throughput",
          choices("span", ["5 min", ""], ["1 h", "3600"], ["24 h", "86400"]),
          draw(["succeeded", "good", "/s"], ["failed", "bad", "/s"]),
        ),
        card("Backlog", null, draw(["waiting", "busy", ""])),
      ),
      card("Groups", all("groups"), groups.length > 0 ? groupTable(groups) : noGroups()),
      h(
        "div.halves",
        card("Handlers", null, handlerTable(figures.handlers.filter(isUsed))),
        card(
          "Workers",
          all("workers"),
          workers.length > 0 ? table(workerColumns, workers) : noWorkers(),
        ),
      ),
    ];
  },
};
