// Plots. Each is drawn in a square that stretches to its box, with its labels outside as plain text.

import { h, svg } from "./dom.js";
import { duration, short } from "./format.js";

const SIDE = 1000;

// A scale places a value from 0 to 1, and has labels at even steps.
export function linear(most, label = short) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 4) / 4));
  const step = power * [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((factor) => 4 * factor * power >= most);
  return { place: (value) => value / (4 * step), labels: [0, 1, 2, 3, 4].map((at) => label(at * step)) };
}

export function logarithmic(values) {
  const powers = values.filter((value) => value != null).map((value) => Math.log10(Math.max(value, 1)));
  const low = powers.length ? Math.floor(Math.min(...powers)) : 1;
  const steps = Math.max(2, Math.ceil(Math.max(low + 1, ...powers)) - low);
  return {
    place: (value) => (Math.log10(Math.max(value, 1)) - low) / steps,
    labels: Array.from({ length: steps + 1 }, (_, at) => duration(10 ** (low + at))),
  };
}

export function plot({ name, up, across, shapes, empty, kind = "" }) {
  const rules = up.map((_, at) => `M0 ${(SIDE * at) / (up.length - 1)}h${SIDE}`).join("");
  const frame = { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none", role: "img", "aria-label": name };
  const axis = (side, labels) => h(`div.${side}`, { "aria-hidden": true }, labels.map((it) => h("span", {}, h("span", {}, it))));
  return h(
    `div.plot.${kind}`,
    {},
    axis("up", up),
    h("div.field", {}, svg("svg", frame, up.length > 1 && svg("path", { class: "rule", d: rules }), shapes), empty && h("p", {}, empty)),
    axis("across", across),
  );
}

// A point with no value breaks the line.
export function line(points, scale, color, isFilled = false) {
  const runs = [[]];
  for (const [x, value] of points) {
    if (value == null) runs.push([]);
    else runs.at(-1).push([Math.max(0, SIDE * x), SIDE * (1 - scale.place(value))].map((it) => it.toFixed(1)));
  }
  const drawn = runs.filter((run) => run.length);
  const stroke = (run) => `M${run[0]}L${run.join("L")}`;
  const area = (run) => `${stroke(run)}V${SIDE}H${run[0][0]}Z`;
  return svg(
    "g",
    { class: color },
    isFilled && svg("path", { class: "area", d: drawn.map(area).join("") }),
    svg("path", { class: "line", d: drawn.map(stroke).join("") }),
  );
}

// Each is [left, bottom, width, height], from 0 to 1.
export function boxes(all, color) {
  const path = (box) => {
    const [left, bottom, width, height] = box.map((it) => SIDE * it);
    return `M${left.toFixed(2)} ${(SIDE - bottom).toFixed(2)}h${width.toFixed(2)}v${-height.toFixed(2)}h${-width.toFixed(2)}Z`;
  };
  return svg("path", { class: `boxes ${color}`, d: all.map(path).join("") });
}

export const legend = (entries) =>
  h("ul.legend", {}, entries.map(([color, text]) => h("li", {}, h(`i.swatch.${color}`), text)));
