// Services and their instances.

import { get } from "../api.js";
import { h } from "../dom.js";
import { number, size } from "../format.js";
import { badge, card, code, empty, figures, heading, link, meter, notice, pager, table } from "../parts.js";

const MEMBERS_A_PAGE = 50;
const running = (it) => `${number(it.running)} of ${number(it.instances)}`;

export async function services(route) {
  const page = await get("services", { from: route.query.get("from"), limit: 50 });
  const columns = [
    ["Service", (it) => link(`#/services/${it.name}`, it.name), "name"],
    ["User", (it) => it.user],
    ["State", (it) => badge(it.state)],
    ["Instances", (it) => meter(it.running, it.instances), "wide"],
    ["Running", running, "number"],
    ["Version", (it) => it.version, "number"],
    ["Image", (it) => (it.image ? code(it.image) : "–")],
    ["Command", (it) => code(it.command), "optional"],
  ];
  const none = empty("No service is here. Make one with", "kaon service start NAME -- COMMAND");
  const list = page.items.length ? table(columns, page.items, (it) => it.name) : none;
  return [heading("Services"), card("By name", null, list, pager(route, "from", page.next))];
}

export async function service(route, name) {
  const it = await get(`services/${name}`);
  const from = Math.max(0, Number(route.query.get("from")) || 0);
  const next = from + MEMBERS_A_PAGE;
  const columns = [
    ["Index", (it) => it.index],
    ["State", (it) => badge(it.state)],
    ["Health", (it) => badge(it.health)],
    ["Agent", (it) => it.agent],
    ["Ports", (it) => it.ports.join(", ") || "–"],
    ["Version", (it) => it.version, "number"],
    ["Restarts", (it) => it.restarts, "number"],
    ["Message", (it) => h("span.clip", { title: it.message }, it.message), "rest"],
  ];
  const members = it.members.map((member, place) => ({ ...member, place })).slice(from, next);
  return [
    heading(it.name, badge(it.state)),
    notice(it.note),
    figures([
      ["Running", running(it)],
      ["User", it.user],
      ["Version", it.version],
      ["Cpus each", number(it.cpus)],
      ["Memory each", it.mem_bytes ? size(it.mem_bytes) : "no limit"],
    ]),
    card("Command", it.image && code(it.image), h("pre.command", {}, it.command || "the image's own")),
    card(
      "Instances",
      null,
      members.length ? table(columns, members, (it) => it.place) : empty("It has none."),
      pager(route, "from", next < it.members.length ? next : null),
    ),
  ];
}
