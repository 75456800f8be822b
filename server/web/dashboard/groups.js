// The list of groups, and one group.

import { h } from "./dom.js";
import { compact, count, duration, lastLine, plural, span, words } from "./format.js";
import {
  ago,
  badge,
  bar,
  card,
  chips,
  choices,
  empty,
  message,
  name,
  number,
  pager,
  table,
  tile,
} from "./parts.js";
import { ask, link, Refusal, rateOf, secondsSince } from "./session.js";

const RUNNING_SHOWN = 8;
const MAX_BRIEFS_KEPT = 1000;

// Turns the counts into numbers, and adds what follows from them.
function digest(group) {
  const counts = Object.fromEntries(Object.entries(group.counts).map(([k, v]) => [k, Number(v)]));
  const left = counts.waiting + counts.running;
  const done = counts.total - left;
  return { ...group, ...counts, left, done, rate: rateOf(`group ${group.id}`, done) };
}

export async function askGroups(parameters) {
  const page = await ask("groups", parameters);
  return { ...page, groups: page.groups.map(digest) };
}

export const titleOf = (group) => group.name || `anonymous ${group.id}`;

function state(group) {
  if (group.stalled) return badge("stalled", "warn");
  if (group.running > 0) return badge("running", "busy");
  if (group.waiting > 0) return badge("waiting", "quiet");
  if (group.failed > 0) return badge("failed", "bad");
  if (group.cancelled > 0) return badge("cancelled", "quiet");
  return group.total > 0 ? badge("succeeded", "good") : badge("empty", "quiet");
}

function progress({ total, succeeded, failed, cancelled, running }) {
  return bar(total, [succeeded, "good"], [failed, "bad"], [cancelled, "quiet"], [running, "busy"]);
}

function timing(group) {
  if (group.finish_time) {
    const millis = Date.parse(group.finish_time) - Date.parse(group.create_time);
    return `took ${millis < 1 ? "under 1 ms" : duration(millis / 1000)}`;
  }
  if (group.rate > 0) return `${span(group.left / group.rate)} left`;
  // Long tasks end too seldom to have a recent rate.
  if (group.done === 0 || group.running === 0) return null;
  return `about ${span((group.left * secondsSince(group.create_time)) / group.done)} left`;
}

export function groupTable(groups) {
  const title = (group) => [
    h("a", { href: link("group", { id: group.id }) }, name(titleOf(group))),
    (group.running === 0 || group.stalled) &&
      group.waiting_reasons.length > 0 &&
      h(`div.note.${group.stalled ? "warn" : "quiet"}`, message(group.waiting_reasons[0])),
  ];
  const done = (group) => [count(group.done), h("span.quiet", ` / ${count(group.total)}`)];
  return table(
    [
      ["Group", "wide", title],
      ["State", "", state],
      ["Progress", "gauge", progress],
      ["Done", "number", done],
      ["Failed", "number", (group) => number(group.failed, "bad")],
      ["Rate", "number", (group) => group.left > 0 && group.rate > 0 && `${compact(group.rate)}/s`],
      ["Time", "number", timing],
      ["Created", "number.quiet", (group) => ago(group.create_time)],
    ],
    groups,
  );
}

export const noGroups = () =>
  empty("There are no groups in this namespace.", "towline submit --group first -- echo hello");

export const groups = {
  load: ({ name, failed, page }) => askGroups({ name, failed, page }),

  show({ groups, next_page_token: next }, { name, failed }) {
    const search = { type: "search", name: "name", value: name ?? "", placeholder: "Find by name" };
    const tools = h(
      "div.tools",
      h("input", { ...search, "aria-label": search.placeholder, autocomplete: "off" }),
      choices("failed", ["All", ""], ["With failures", "1"]),
    );
    const none = next
      ? empty("None among the groups searched so far. The next page looks further back.")
      : name || failed
        ? empty("No group matches.")
        : noGroups();
    return card("Groups", tools, groups.length > 0 ? groupTable(groups) : none, pager(next));
  },
};

const briefs = new Map();

// Adds a task's input and error. They may have to come from the store, so they are asked for once.
async function withBrief(id, task) {
  const key = `${id} ${task.index} ${task.generation} ${task.failure !== undefined}`;
  if (briefs.size >= MAX_BRIEFS_KEPT) briefs.clear();
  try {
    if (!briefs.has(key)) briefs.set(key, await ask("task", { id, index: task.index, brief: 1 }));
  } catch (error) {
    // It may have been forgotten since, or be damaged. Its own page says so.
    if (!(error instanceof Refusal)) throw error;
  }
  return { ...task, brief: briefs.get(key) };
}

function errorOf({ failure, brief }) {
  const said = brief?.output?.stderr?.text;
  return [
    name(brief?.result?.failure?.message || words(failure.reason)),
    said ? h("div.note.quiet.mono", name(lastLine(said))) : null,
  ];
}

function taskColumns(id) {
  const input = (data) => (data.text === null ? h("span.quiet", "binary") : name(data.text));
  return [
    ["Task", "", ({ index }) => h("a", { href: link("task", { id, index }) }, `#${index}`)],
    ["Input", "wide.mono", ({ brief }) => brief && input(brief.input.data)],
  ];
}

function failureCard({ group, failures, next_page_token: next }) {
  const columns = [
    ...taskColumns(group.id),
    ["Error", "wide", errorOf],
    ["Worker", "", (task) => name(task.execution.worker)],
    ["Attempts", "number", (task) => task.execution.attempts],
    ["Ran", "number", (task) => duration(task.execution.run_time)],
    ["Ended", "number.quiet", (task) => ago(task.execution.finish_time)],
  ];
  const none = next
    ? "None among the results searched so far. The next page looks further."
    : group.name
      ? "No more."
      : "An anonymous group forgets the results that its client has read.";
  const list = failures.length > 0 ? table(columns, failures) : empty(none);
  return card("Failed tasks", null, list, pager(next));
}

function runningCard({ group, running }) {
  const columns = [
    ...taskColumns(group.id),
    ["Worker", "", (task) => name(task.worker)],
    ["Held for", "number", (task) => span(secondsSince(task.dispatch_time))],
  ];
  return card("Running longest", null, table(columns, running));
}

export const group = {
  section: "groups",

  async load({ id, page }) {
    const view = await ask("group", { id, page });
    const withBriefs = (tasks) => Promise.all(tasks.map((task) => withBrief(id, task)));
    return {
      ...view,
      group: digest(view.group),
      failures: await withBriefs(view.failures),
      running: await withBriefs(view.longest_running.slice(0, RUNNING_SHOWN)),
    };
  },

  show(view) {
    const { group } = view;
    const percent = (part) => `${Math.floor((1000 * part) / Math.max(1, group.total)) / 10}%`;
    const share = (label, part, tone) =>
      tile(label, count(part), percent(part), part ? tone : "quiet");
    const facts = [
      plural(group.total, "task"),
      ["created ", ago(group.create_time)],
      group.left > 0 && group.rate > 0 && `${compact(group.rate)}/s`,
      timing(group),
      !group.durable && "not durable",
      `id ${group.id}`,
    ];
    const reasons = group.waiting_reasons.map((reason) => h("li", message(reason)));
    return [
      h("div.title", h("h1", name(titleOf(group))), state(group), chips(view.handlers)),
      h(
        "div.facts",
        facts.filter(Boolean).map((fact) => h("span", fact)),
      ),
      h("div.large", progress(group)),
      h(
        "div.tiles",
        share("Succeeded", group.succeeded, "plain"),
        share("Failed", group.failed, "bad"),
        share("Cancelled", group.cancelled, "plain"),
        share("Running", group.running, "plain"),
        share("Waiting", group.waiting, group.stalled ? "warn" : "plain"),
      ),
      reasons.length > 0 && card("Why tasks wait", null, h("ul.reasons", reasons)),
      group.failed > 0 && failureCard(view),
      view.running.length > 0 && runningCard(view),
    ];
  },
};
