// Signs in, picks the view that the address names, and draws it anew every second.

import * as api from "./api.js";
import { patch } from "./dom.js";
import * as live from "./live.js";
import { empty, heading } from "./parts.js";
import { agents } from "./views/agents.js";
import { job } from "./views/job.js";
import { jobs } from "./views/jobs.js";
import { overview } from "./views/overview.js";
import { service, services } from "./views/services.js";
import { task } from "./views/task.js";

const INTERVAL_MS = 1000;
const VIEWS = [
  [/^\/$/, overview],
  [/^\/jobs$/, jobs],
  [/^\/jobs\/(\d+)$/, job],
  [/^\/jobs\/(\d+)\/tasks\/(\d+)$/, task],
  [/^\/agents$/, agents],
  [/^\/services$/, services],
  [/^\/services\/([\w.-]+)$/, service],
];

const find = (selector) => document.querySelector(selector);
const main = find("main");
let turn = 0;
let timer;
let isPaused = false;
let shownPath;
// Why the last cancel or retry failed. It stays until the next one, or the next view.
let complaint;

function currentRoute() {
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  return {
    path,
    query: new URLSearchParams(search),
    with(name, value) {
      const query = new URLSearchParams(search);
      if (value == null) query.delete(name);
      else query.set(name, value);
      return `#${path}?${query}`;
    },
    // A view sets it to be drawn again at once, or to null if nothing of it can change.
    delay: INTERVAL_MS,
    async change(route) {
      complaint = await api.post(route).then(() => null, (error) => error.message);
      draw();
    },
  };
}

async function render(route) {
  const [pattern, view] = VIEWS.find(([pattern]) => pattern.test(route.path)) ?? [];
  try {
    if (view) return await view(route, ...route.path.match(pattern).slice(1));
    throw new api.Refusal(404, "there is no such page");
  } catch (error) {
    const title = { 400: "Not found", 403: "Not yours", 404: "Not found" }[error.status];
    if (!title) throw error;
    return [heading(title), empty(error.message)];
  }
}

async function draw() {
  clearTimeout(timer);
  const [mine, route] = [++turn, currentRoute()];
  showSignIn(!api.hasToken());
  if (!api.hasToken()) return;
  try {
    await live.read();
    const nodes = await render(route);
    if (mine !== turn) return;
    show(route, nodes);
    tell(complaint);
  } catch (error) {
    if (mine !== turn) return;
    if (error.status === 401) return signOut("The master no longer takes that token. Sign in again.");
    tell(error.message);
  }
  main.ariaBusy = null;
  if (!isPaused && !document.hidden && route.delay != null) timer = setTimeout(draw, route.delay);
}

function show({ path }, nodes) {
  const isNew = path !== shownPath;
  const hadFocus = main.contains(document.activeElement);
  if (isNew) main.replaceChildren();
  patch(main, nodes);
  document.title = `${main.querySelector("h1").textContent} · kaon`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.section === path.split("/")[1] ? "page" : null;
  }
  if (isNew) scrollTo(0, 0);
  if ((isNew && shownPath) || (hadFocus && !main.contains(document.activeElement))) main.focus({ preventScroll: true });
  shownPath = path;
}

function tell(trouble) {
  const banner = find("#trouble");
  banner.hidden = !trouble;
  if (banner.textContent !== (trouble ?? "")) banner.textContent = trouble;
}

function showSignIn(isShown) {
  find("#sign-in").hidden = !isShown;
  for (const selector of ["main", "nav", "#pause", "#sign-out"]) find(selector).hidden = isShown;
  if (isShown) find("#token").focus();
}

function signOut(why) {
  api.signOut();
  live.forget();
  main.replaceChildren();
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
  complaint = null;
  main.ariaBusy = true;
  draw();
});
document.addEventListener("visibilitychange", () => document.hidden || isPaused || draw());
setTheme(localStorage.getItem("kaon-theme") ?? "auto");
draw();
