// Services, their instances, and their logs.

import { get, getIfAny } from "../api.js";
import { h } from "../dom.js";
import { number, size } from "../format.js";
import { getLogs, logCards } from "../logs.js";
import { STATE, agentLink, badge, card, code, empty, figures, heading, link, meter, notice, pager, reasonList, table } from "../parts.js";

const running = (it) => `${number(it.running)} of ${number(it.instances)}`;

export async function services(route) {
  const page = await route.page("from", "services", { limit: 50 });
  const columns = [
    ["Service", (it) => link(`#/services/${it.name}`, it.name), "name"],
    STATE,
    ["User", (it) => it.user],
    ["Instances", (it) => meter(it.running, it.instances), "wide bare"],
    ["Running", running, "number"],
    ["Version", (it) => it.version, "number"],
    ["Image", (it) => (it.image ? code(it.image) : "–"), "optional"],
    ["Command", (it) => code(it.command), "optional"],
  ];
  const none = empty("No service is here. Make one with", "kaon service start NAME -- COMMAND");
  const list = page.items.length ? table(columns, page.items, (it) => it.name) : none;
  return [heading("Services"), card("By name", null, list, pager(route, "from", page.next))];
}

export async function service(route, name) {
  const it = await route.page("from", `services/${name}`, { limit: 50 });
  const work = it.running < it.instances ? await getIfAny(`work/${it.id}`) : null;
  const address = (member) => `#/services/${name}/instances/${member.index}`;
  const columns = [
    ["Instance", (it) => link(address(it), it.index), "name"],
    STATE,
    ["Health", (it) => badge(it.health)],
    ["Agent", (it) => agentLink(it.agent)],
    ["Ports", (it) => it.ports.join(", ") || "–"],
    ["Version", (it) => it.version, "number"],
    ["Restarts", (it) => it.restarts, "number"],
    ["Message", (it) => h("span.clip", { title: it.message }, it.message), "rest"],
    ["Output", (it) => link(address(it), "Logs"), "bare"],
  ];
  const members = it.members.map((member, place) => ({ ...member, place }));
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
    reasonList(work?.reasons),
    card("Command", it.image && code(it.image), h("pre.command", {}, it.command || "the image's own")),
    card(
      "Instances",
      null,
      members.length ? table(columns, members, (it) => it.place) : empty("It has none."),
      pager(route, "from", it.next),
    ),
  ];
}

export async function instance(route, name, index) {
  const path = `services/${name}/instances/${index}`;
  const [it, logs] = await Promise.all([get(path), getLogs(route, `${path}/logs`)]);
  return [
    heading(`Instance ${index}`, h("span.id", {}, "of ", link(`#/services/${name}`, name)), badge(it.state)),
    notice(it.message),
    figures([
      ["Agent", agentLink(it.agent)],
      ["Health", it.health],
      ["Ports", it.ports.join(", ") || "–"],
      ["Version", it.version],
      ["Restarts", number(it.restarts)],
    ]),
    logCards(route, logs, it.agent, `kaon service logs ${name} ${index}`),
  ];
}
