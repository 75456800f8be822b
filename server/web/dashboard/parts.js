// What several pages are made of.

import { h } from "./dom.js";
import { count, span } from "./format.js";
import { linkHere, place, secondsSince } from "./session.js";

// Tones are good, busy, warn, bad and quiet.
export const badge = (text, tone) => h(`span.badge.${tone}`, text);

// A user's text, on one line.
export const name = (text) => h("bdi.name", { title: text }, text);

// The coordinator's messages mark names with backticks.
export const message = (text) =>
  text.split(/`([^`]*)`/).map((part, i) => (i % 2 === 1 ? h("code", part) : part));

export const number = (value, tone = "plain") =>
  h(`span.${Number(value) === 0 ? "quiet" : tone}`, count(value));

export const ago = (time) =>
  h("time", { title: new Date(time).toLocaleString() }, `${span(secondsSince(time))} ago`);

export const chips = (texts) => texts.map((text) => h("bdi.chip", { title: text }, text));

export function card(title, aside, ...content) {
  return h("section.card", h("div.head", h("h2", title), aside), content);
}

export function tile(label, value, detail, tone = "plain") {
  return h("div.tile", h("div.label", label), h(`div.value.${tone}`, value), h("div.sub", detail));
}

export function empty(text, command) {
  return h("div.empty", h("p", text), command && h("code", command));
}

// Each column is [heading, its classes, a function from a row to its content].
export function table(columns, rows) {
  const tag = (cell, classes) => (classes ? `${cell}.${classes}` : cell);
  const headings = columns.map(([heading, classes]) => h(tag("th", classes), heading));
  const cells = (row) => columns.map(([, classes, show]) => h(tag("td", classes), show(row)));
  const body = rows.map((row) => h("tr", cells(row)));
  return h("div.scroll", h("table", h("thead", h("tr", headings)), h("tbody", body)));
}

// Parts are [amount, tone]. One that is not nothing can always be seen.
export function bar(total, ...parts) {
  const widths = parts.map(([amount]) => (amount > 0 ? Math.max(1, (100 * amount) / total) : 0));
  const scale = Math.min(1, 100 / widths.reduce((sum, width) => sum + width));
  let end = 0;
  const rects = parts.map(([, tone], i) => {
    const x = end;
    end += widths[i] * scale;
    return h(`rect.${tone}`, { x: `${x}%`, width: `${end - x}%`, height: "100%" });
  });
  return h("svg.bar", { "aria-hidden": true }, rects);
}

// Each choice is [text, the value of the page's parameter].
export function choices(parameter, ...options) {
  const current = place()[parameter] ?? "";
  const option = ([text, value]) => {
    const href = linkHere({ [parameter]: value, page: "" });
    return h("a", { href, "aria-current": value === current }, text);
  };
  return h("div.choices", options.map(option));
}

export function pager(next) {
  if (!next && !place().page) return null;
  return h(
    "div.pager",
    place().page ? h("a", { href: linkHere({ page: "" }) }, "← First page") : h("span"),
    next ? h("a", { href: linkHere({ page: next }) }, "Next page →") : null,
  );
}
