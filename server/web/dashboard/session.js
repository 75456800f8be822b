// Where the user is, and the way to the coordinator. The address's fragment has all that a page
// shows, as in "#group?namespace=ml&id=7", so that every view can be bookmarked.

export function place() {
  const [, page, query] = /^#?([^?]*)\??(.*)$/.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), view: page || "overview" };
}

export const namespace = () => place().namespace ?? "default";

const encode = (parameters) =>
  new URLSearchParams(Object.entries(parameters).filter(([, value]) => (value ?? "") !== ""));

// Of a page in this namespace.
export function link(view, parameters = {}) {
  const query = encode({ namespace: place().namespace, ...parameters }).toString();
  return `#${view}${query ? `?${query}` : ""}`;
}

// Of this page, with some parameters changed.
export function linkHere(changes) {
  const { view, ...parameters } = place();
  return link(view, { ...parameters, ...changes });
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function ask(route, parameters = {}) {
  const query = encode({ namespace: namespace(), ...parameters });
  // The location has no password, which the document's address can have and fetch would refuse.
  const url = new URL(`api/${route}?${query}`, location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(10_000) });
  if (!response.ok) throw new Refusal(response.status, (await response.text()).trim());
  return response.json();
}

// Ages go by the coordinator's clock, since the browser's may differ.
let skewMillis = 0;
export function setClock(millis) {
  skewMillis = millis - Date.now();
}
export const secondsSince = (time) => (Date.now() + skewMillis - Date.parse(time)) / 1000;

const RATE_WINDOW_MILLIS = 30_000;
const MIN_EVENTS_FOR_RATE = 10;
const samplesByKey = new Map();

// Notes the value of a counter, and returns how fast it has grown lately, or null if that is unknown.
export function rateOf(key, value) {
  const now = performance.now();
  for (const [other, samples] of samplesByKey) {
    while (now - samples[0]?.time > RATE_WINDOW_MILLIS) samples.shift();
    if (samples.length === 0) samplesByKey.delete(other);
  }
  const samples = samplesByKey.get(key)?.filter((sample) => sample.value <= value) ?? [];
  samplesByKey.set(key, [...samples, { time: now, value }]);
  const seconds = (now - samples[0]?.time) / 1000;
  const events = value - samples[0]?.value;
  return seconds >= 1 && events >= MIN_EVENTS_FOR_RATE ? events / seconds : null;
}
