// Agents and their cores.

import { get } from "../api.js";
import { h } from "../dom.js";
import { number, plural, share, size } from "../format.js";
import { badge, card, empty, heading, meter, note, pager, table } from "../parts.js";

const MOST_CELLS = 128;
const none = () => empty("No agent has joined. Start one with", "kaon agent");

// Leases are amounts, and not certain cores, so the cells fill from the first.
function cores({ cpus, leased_cpus }) {
  const each = Math.ceil(cpus / MOST_CELLS);
  const cell = (_, at) => h("i", { style: { "--full": share(Math.max(0, leased_cpus - at * each), each) } });
  const name = `${number(leased_cpus)} of ${plural(cpus, "cpu")} leased`;
  return h("div.cores", { role: "img", "aria-label": name, title: name }, Array.from({ length: Math.ceil(cpus / each) }, cell));
}

const NAME = ["Agent", (it) => h("strong", {}, it.name)];
const STATE = ["State", (it) => badge(it.state)];
const CORES = ["Cpus", cores, "widest"];
const LEASED = ["Leased", (it) => `${number(it.leased_cpus)} of ${number(it.cpus)}`, "number"];

export const agentList = (all) => (all.length ? table([NAME, STATE, CORES, LEASED], all, (it) => it.name) : none());

export async function agents(route) {
  const [cluster, page] = await Promise.all([get("cluster"), get("agents", { from: route.query.get("from"), limit: 50 })]);
  const chips = (all) => h("div.chips", {}, all.map((it) => h("span", {}, it)));
  const memory = (it) => [meter(it.leased_mem_bytes, it.mem_bytes), note(`${size(it.leased_mem_bytes)} of ${size(it.mem_bytes)}`)];
  const more = [["Memory", memory], ["Labels", (it) => chips(it.labels)], ["Enforces", (it) => it.enforces.join(", ") || "–", "soft"]];
  return [
    heading("Agents"),
    card(
      `${number(cluster.agents_up)} up, ${number(cluster.agents_lost)} lost`,
      note(`${number(cluster.leased_cpus)} of ${plural(cluster.cpus, "cpu")} leased`),
      page.items.length ? table([NAME, STATE, CORES, LEASED, ...more], page.items, (it) => it.name) : none(),
      pager(route, "from", page.next),
    ),
  ];
}
