// Agents, their cores, and what runs on each.

import { get } from "../api.js";
import { h } from "../dom.js";
import { number, plural, share, size } from "../format.js";
import { STATE, agentLink, badge, card, chips, empty, figures, filters, heading, meter, note, pager, table, tabs } from "../parts.js";
import { workTable } from "./work.js";

const MOST_CELLS = 128;
const none = () => empty("No agent has joined. Start one with", "kaon agent");

// Leases are amounts, and not certain cores, so the cells fill from the first.
function cores({ cpus, leased_cpus }) {
  const each = Math.ceil(cpus / MOST_CELLS) || 1;
  const cell = (_, at) => h("i", { style: { "--full": share(Math.max(0, leased_cpus - at * each), each) } });
  const name = `${number(leased_cpus)} of ${plural(cpus, "cpu")} leased`;
  return h("div.cores", { role: "img", "aria-label": name, title: name }, Array.from({ length: Math.ceil(cpus / each) }, cell));
}

const NAME = ["Agent", (it) => agentLink(it.name), "name"];
const CORES = ["Cpus", cores, "widest bare"];
const LEASED = ["Leased", (it) => `${number(it.leased_cpus)} of ${number(it.cpus)}`, "number"];

const load = (it) => (it.load == null ? "–" : number(it.load));

export const agentList = (all) => (all.length ? table([NAME, STATE, CORES, LEASED], all, (it) => it.name) : none());

export async function agents(route) {
  const chosen = route.pick("search", "up");
  const [cluster, page] = await Promise.all([get("cluster"), route.page("from", "agents", { ...chosen, limit: 50 })]);
  const memory = (it) => [meter(it.leased_mem_bytes, it.mem_bytes), note(`${size(it.leased_mem_bytes)} of ${size(it.mem_bytes)}`)];
  const more = [["Load", load, "number"], ["Memory", memory, "optional"], ["Labels", (it) => chips(it.labels), "optional"]];
  const nothing = chosen.search || chosen.up ? empty("No agent matches.") : none();
  return [
    heading("Agents"),
    filters(route, [["search", "Name or label"]], tabs(route, "up", [[null, "all"], ["false", "draining or lost"]])),
    card(
      `${number(cluster.agents_up)} up, ${number(cluster.agents_lost)} lost`,
      note(`${number(cluster.leased_cpus)} of ${plural(cluster.cpus, "cpu")} leased`),
      page.items.length ? table([NAME, STATE, CORES, LEASED, ...more], page.items, (it) => it.name) : nothing,
      pager(route, "from", page.next),
    ),
  ];
}

export async function agent(route, encodedName) {
  const it = await get(`agents/${encodedName}`);
  const work = await route.page("from", "work", { agent: it.name, limit: 50 });
  const named = Object.entries(it.resources).map(([name, count]) => [name, `${number(it.leased_resources[name] ?? 0)} of ${number(count)}`, "leased"]);
  return [
    heading(it.name, badge(it.state), chips(it.labels)),
    figures([
      ["Cpus", `${number(it.leased_cpus)} of ${number(it.cpus)}`, "leased"],
      ["Memory", size(it.leased_mem_bytes), `leased, of ${size(it.mem_bytes)}`],
      ["Load", load(it), "the average of its host"],
      ...named,
    ]),
    it.cpus > 0 && card("Cpus", note(`It enforces ${it.enforces.join(" and ") || "neither limits nor containers"}`), h("div.large", {}, cores(it))),
    card(
      "What runs here",
      null,
      work.items.length ? workTable(work.items, { hasWaiting: false }) : empty("Nothing runs here."),
      pager(route, "from", work.next),
    ),
  ];
}
