// A chart of the coordinator's history. The legend reads out the point under the pointer.

import { h } from "./dom.js";
import { compact, span } from "./format.js";

const WIDTH = 1000;
const HEIGHT = 100;

// How far from the left the pointer is in a chart, from 0 to 1.
let pointer = null;

// Returns whether the charts must be drawn again.
export function followPointer(event) {
  const box = event.target.closest?.(".plot")?.getBoundingClientRect();
  const before = pointer;
  pointer = box ? (event.clientX - box.left) / box.width : null;
  return pointer !== before;
}

// A top for the axis, whose half is a round number too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value);
}

// `points` have a `time`, in seconds from now. Each of `series` is [key, tone, unit].
export function chart(points, seconds, series) {
  const shown = points.filter(({ time }) => time >= -seconds);
  const top = roundUp(Math.max(2, ...shown.flatMap((point) => series.map(([key]) => point[key]))));
  const x = ({ time }) => ((1 + time / seconds) * WIDTH).toFixed(1);
  const y = (value) => ((1 - value / top) * HEIGHT).toFixed(2);

  const draw = ([key, tone], i) => {
    if (shown.length === 0 || (i > 0 && shown.every((point) => point[key] === 0))) return null;
    const line = `M${shown.map((point) => `${x(point)},${y(point[key])}`).join("L")}`;
    return [
      h(`path.area.${tone}`, { d: `${line}V${HEIGHT}H${x(shown[0])}Z` }),
      h(`path.stroke.${tone}`, { d: line }),
    ];
  };
  const rule = (at) => h("line.rule", { x2: WIDTH, y1: at, y2: at });
  const picked =
    pointer === null ? undefined : shown.find(({ time }) => time >= (pointer - 1) * seconds);
  const key = ([name, tone, unit]) =>
    h("span", h(`i.${tone}`), picked && h("b", compact(picked[name]), unit, " "), name);

  return h(
    "div.chart",
    h(
      "div.legend",
      series.map(key),
      picked && h("time", new Date(Date.now() + picked.time * 1000).toLocaleTimeString()),
    ),
    h("div.y", h("span", compact(top)), h("span", compact(top / 2)), h("span", "0")),
    h(
      "svg.plot",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
      [0, HEIGHT / 2, HEIGHT].map(rule),
      series.map(draw),
      picked && h("line.cursor", { x1: x(picked), x2: x(picked), y2: HEIGHT }),
    ),
    h("div.x", h("span", `${span(seconds)} ago`), h("span", span(seconds / 2)), h("span", "now")),
  );
}
