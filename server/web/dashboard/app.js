// Keeps the page that the address names up to date. A page is {load(place), show(data, place)}.

import { followPointer } from "./chart.js";
import { h, update } from "./dom.js";
import { group, groups } from "./groups.js";
import { queues, topics, workers } from "./lists.js";
import { overview } from "./overview.js";
import { message } from "./parts.js";
import { ask, link, linkHere, namespace, place, Refusal, setClock } from "./session.js";
import { task } from "./task.js";

const REFRESH_MILLIS = 2000;
const PAGES = new Map(Object.entries({ overview, groups, workers, queues, topics, group, task }));

const state = {
  namespaces: [],
  shown: null, // The last page that loaded: {page, data, place, hash}.
  problem: null,
  turn: 0, // Of the latest refresh. Earlier ones are dropped when they end.
  timer: 0,
};

const pageHere = () => PAGES.get(place().view) ?? overview;

function header() {
  const current = PAGES.get(pageHere().section) ?? pageHere();
  const tab = ([view, page]) =>
    !page.section && h("a", { href: link(view), "aria-current": page === current }, view);
  const names = [...new Set([namespace(), ...state.namespaces])].sort();
  const option = (text) => h("option", { selected: text === namespace() }, text);
  const status = state.problem?.status;
  const isLive = state.problem === null || status === 400 || status === 404;
  const pulse = isLive ? "live" : status === 503 ? "not serving" : "offline";
  return [
    h("a.brand", { href: link("overview") }, h("img", { src: "icon.svg", alt: "" }), "Towline"),
    h("nav", [...PAGES].map(tab)),
    h("span.pulse", h(isLive ? "i.good" : "i.warn"), pulse),
    h("label", "Namespace", h("select", { name: "namespace" }, names.map(option))),
    h("button", { name: "theme", title: "Light or dark", "aria-label": "Light or dark" }, "◐"),
  ];
}

function banner({ problem, shown }) {
  if (problem.status === 401) return "The token is no longer accepted. Reload to give another.";
  const text = problem instanceof Refusal ? problem.message : "the coordinator does not answer";
  const sentence = `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
  return [message(sentence), shown && " Below is what it said last."];
}

function draw() {
  const { problem, shown } = state;
  const content = shown?.page.show(shown.data, shown.place);
  update(document.querySelector("header"), header());
  update(
    document.querySelector("main"),
    h("div", { role: "status" }, problem && h("p.banner", banner(state))),
    h(problem ? "div.page.stale" : "div.page", content),
  );
}

async function refresh() {
  clearTimeout(state.timer);
  const turn = ++state.turn;
  const next = { page: pageHere(), place: place(), hash: location.hash };
  const [status, data] = await Promise.allSettled([ask("status"), next.page.load(next.place)]);
  if (turn !== state.turn) return;
  if (status.value) {
    setClock(status.value.now_millis);
    state.namespaces = status.value.namespaces;
  }
  state.problem = data.reason ?? null;
  if (data.value) {
    if (state.shown?.page !== next.page || state.shown.place.page !== next.place.page) scroll(0, 0);
    state.shown = { ...next, data: data.value };
  } else if (state.shown?.hash !== next.hash) {
    state.shown = null;
  }
  // After a 401, each further request would have the browser ask for the token again.
  if (!document.hidden && state.problem?.status !== 401) {
    state.timer = setTimeout(refresh, REFRESH_MILLIS);
  }
  draw();
}

function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

// The choice is kept only while it differs from the system's.
function toggleTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark";
  setTheme(theme);
  if (theme === system) localStorage.removeItem("towline-theme");
  else localStorage.setItem("towline-theme", theme);
}

addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
document.addEventListener("pointermove", (event) => followPointer(event) && draw());
document.addEventListener("click", ({ target }) => target.name === "theme" && toggleTheme());
document.addEventListener("input", ({ target }) => {
  if (target.name === "name") location.replace(linkHere({ name: target.value, page: "" }));
  if (target.name !== "namespace") return;
  location.assign(link(pageHere().section ?? place().view, { namespace: target.value }));
  target.blur();
});

setTheme(localStorage.getItem("towline-theme"));
draw();
refresh();
