"use strict";
const [commits, trends] = JSON.parse(document.getElementById("data").textContent);
const sections = [...document.querySelectorAll("section")];
const [filter, changed] = ["filter", "changed"].map((id) => document.getElementById(id));

function applyFilter() {
  const wanted = filter.value.toLowerCase();
  for (const section of sections) {
    const matches = section.querySelector("h3").textContent.toLowerCase().includes(wanted);
    section.hidden = !matches || (changed.checked && section.dataset.changes === "0");
  }
  for (const row of document.querySelectorAll("tr[data-trend]")) {
    row.hidden = sections[row.dataset.trend].hidden;
  }
}

function amount(value, unit) {
  if (unit === "ratio") return `${value.toFixed(4)}×`;
  if (unit !== "s") return `${value.toLocaleString("en")} ${unit}`;
  const [symbol, size] = [["s", 1], ["ms", 1e-3], ["µs", 1e-6]].find((it) => value >= it[1]) ?? ["ns", 1e-9];
  return `${(value / size).toPrecision(4)} ${symbol}`;
}

// Shows the commit under the pointer, or the one that the arrow keys choose.
function follow(section, [unit, places, values]) {
  const svg = section.querySelector("svg");
  const [left, right] = [svg.dataset.left, svg.dataset.right].map(Number);
  const share = (right - left) / values.length;
  let chosen = values.length;
  function choose(point) {
    chosen = Math.max(0, Math.min(values.length - 1, point));
    const [hash, time] = commits[places[chosen]];
    const day = time === null ? "" : ` on ${new Date(time * 1000).toJSON()?.slice(0, 10)}`;
    section.querySelector("output").textContent = `${hash ?? "A run"}${day}: ${amount(values[chosen], unit)}`;
    const cursor = svg.querySelector(".cursor");
    cursor.setAttribute("transform", `translate(${left + share * (chosen + 0.5)})`);
    cursor.setAttribute("visibility", "visible");
  }
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    choose(Math.floor((x - left) / share));
  });
  svg.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) choose(chosen + step);
  });
}

sections.forEach((section, number) => follow(section, trends[number]));
const form = document.querySelector("form");
form.addEventListener("input", applyFilter);
form.addEventListener("submit", (event) => event.preventDefault());
form.hidden = false;
