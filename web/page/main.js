// Signs in, picks the view that the address names, and draws it anew every second.

import { leaveView } from "./actions.js";
import * as api from "./api.js";
import { h, patch } from "./dom.js";
import { empty, heading, prose } from "./parts.js";
import { Route } from "./route.js";
import { agent, agents } from "./views/agents.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { overview } from "./views/overview.js";
import { instance, service, services } from "./views/services.js";
import { task } from "./views/task.js";
import { usage } from "./views/usage.js";
import { allWork, work } from "./views/work.js";

// An answer that takes longer makes what is shown stale.
const PATIENCE_MS = 3000;
const VIEWS = [
  [/^\/$/, overview],
  [/^\/work$/, allWork],
  [/^\/work\/(\d+)$/, work],
  [/^\/jobs$/, jobs],
  [/^\/jobs\/(\d+)$/, job],
  [/^\/jobs\/(\d+)\/tasks\/(\d+)$/, task],
  [/^\/agents$/, agents],
  [/^\/agents\/([\w.~!*'()%-]+)$/, agent],
  [/^\/services$/, services],
  [/^\/services\/([\w.-]+)$/, service],
  [/^\/services\/([\w.-]+)\/instances\/(\d+)$/, instance],
  [/^\/usage$/, usage],
];

const find = (selector) => document.querySelector(selector);
const main = find("main");
let turn = 0;
let timer;
let isPaused = false;
// The path of the view on the page, and when its data came.
let shown = null;

async function render(route) {
  const [pattern, view] = VIEWS.find(([pattern]) => pattern.test(route.path)) ?? [];
  try {
    if (view) return await view(route, ...route.path.match(pattern).slice(1));
    throw new api.Refusal(404, "there is no such page");
  } catch (error) {
    const title = { 400: "Not understood", 403: "Not yours", 404: "Not found" }[error.status];
    if (!title) throw error;
    return [heading(title), empty(prose(error.message))];
  }
}

async function draw() {
  clearTimeout(timer);
  const [mine, route] = [++turn, new Route(location.hash)];
  showSignIn(!api.hasToken());
  if (!api.hasToken()) return;
  timer = setTimeout(() => markStale(route, "The master doesn't answer."), PATIENCE_MS);
  try {
    const [caller, nodes] = await Promise.all([api.get("whoami"), render(route)]);
    if (mine !== turn) return;
    patch(find("#caller"), [h("span.unseen", {}, "Signed in as "), h("strong", {}, caller.name), " ", h("span.soft", {}, caller.role)]);
    show(route, nodes);
    if (isPaused) markStale(route, "Paused.");
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return signOut("The master no longer takes that token. Sign in again.");
    markStale(route, error.status === 0 ? error.message : `The master can't answer: ${error.message.trim()}.`);
    if (!(error instanceof api.Refusal)) reportError(error);
  }
  clearTimeout(timer);
  if (!isPaused && !document.hidden) timer = setTimeout(draw, route.delay);
}

function show(route, nodes) {
  const isNew = route.path !== shown?.path;
  const hadFocus = main.contains(document.activeElement);
  if (isNew) main.replaceChildren();
  patch(main, nodes);
  // The view may have left a page that is no longer there.
  if (location.hash === route.hash && route.with({}) !== new Route(route.hash).with({})) history.replaceState(null, "", route.with({}));
  document.title = `${main.querySelector("h1").textContent} · kaon`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.section === route.path.split("/")[1] ? "page" : null;
  }
  if (isNew) scrollTo(0, 0);
  if ((isNew && shown) || (hadFocus && !main.contains(document.activeElement))) main.focus({ preventScroll: true });
  shown = { path: route.path, at: new Date() };
  tell(null);
}

function markStale(route, why) {
  // One view's data must not stand under another's address.
  if (route.path !== shown?.path) {
    main.replaceChildren();
    shown = null;
  }
  const age = shown && `What you see is stale, from ${shown.at.toLocaleTimeString()}.`;
  tell([why, age, !isPaused && "This page keeps asking."].filter(Boolean).join(" "));
}

function tell(trouble) {
  const banner = find("#trouble");
  banner.hidden = !trouble;
  if (banner.textContent !== (trouble ?? "")) banner.textContent = trouble;
  main.classList.toggle("stale", Boolean(trouble) && !isPaused);
  main.ariaBusy = null;
}

function showSignIn(isShown) {
  find("#sign-in").hidden = !isShown;
  for (const selector of ["main", "nav", "#pause", "#caller", "#sign-out"]) find(selector).hidden = isShown;
  if (isShown) find("#token").focus();
}

function signOut(why) {
  api.signOut();
  leaveView();
  main.replaceChildren();
  find("#caller").replaceChildren();
  shown = null;
  tell(null);
  document.title = "kaon";
  find("#refusal").textContent = why;
  draw();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  find("#theme").textContent = `Theme: ${theme}`;
}

find("#sign-in").onsubmit = async (event) => {
  event.preventDefault();
  try {
    await api.signIn(find("#token").value.trim());
    find("#token").value = find("#refusal").textContent = "";
    draw();
    main.focus();
  } catch (error) {
    const hint = "That token can't read this cluster. Use the one in your access file or in access.toml, not an agent's.";
    find("#refusal").textContent = error.status === 401 ? hint : error.message;
  }
};
find("#sign-out").onclick = () => signOut("");
find("#pause").onclick = () => {
  isPaused = !isPaused;
  find("#pause").ariaPressed = isPaused;
  draw();
};
find("#theme").onclick = () => {
  const theme = { auto: "light", light: "dark" }[document.documentElement.dataset.theme] ?? "auto";
  localStorage.setItem("kaon-theme", theme);
  setTheme(theme);
};
addEventListener("hashchange", () => {
  leaveView();
  main.ariaBusy = true;
  draw();
});
// Back may also lead to another site, and the browser may keep this page for Forward.
addEventListener("pagehide", leaveView);
addEventListener("changed", draw);
document.addEventListener("visibilitychange", () => document.hidden || isPaused || draw());
setTheme(localStorage.getItem("kaon-theme") ?? "auto");
draw();
