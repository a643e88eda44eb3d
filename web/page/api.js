// Requests to the master. The token goes only into a header, and only this tab keeps it.

const KEY = "kaon-token";
const TIMEOUT_MS = 15_000;

// Its status is 0 if no answer came.
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(KEY) !== null;
export const signOut = () => sessionStorage.removeItem(KEY);

export async function signIn(token) {
  // A header can hold nothing else, and no token does.
  if (!/^[!-~]+$/.test(token)) throw new Refusal(401, "that is no token");
  await send("whoami", "GET", token);
  sessionStorage.setItem(KEY, token);
}

async function send(route, method, token = sessionStorage.getItem(KEY)) {
  const request = { method, headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(TIMEOUT_MS) };
  const unanswered = () => Promise.reject(new Refusal(0, "The master doesn't answer."));
  const response = await fetch(`api/v1/${route}`, request).catch(unanswered);
  const body = await response.text().catch(unanswered);
  if (response.ok) return JSON.parse(body);
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Refusal(response.status, isJson ? JSON.parse(body).error : body);
}

export function get(route, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  return send(`${route}?${query}`, "GET");
}

export const post = (route) => send(route, "POST");

// Gives null for what is not there, or is another's.
export const getIfAny = (...request) =>
  get(...request).catch((error) => ([403, 404].includes(error.status) ? null : Promise.reject(error)));

let lately = {};

// The latest answer to a request that may be slow, or null. No view waits for it: it asks anew in the background.
export function getLately(...request) {
  const key = JSON.stringify(request);
  if (lately.key !== key) lately = { key, answer: null };
  const mine = lately;
  mine.asking ??= get(...request)
    .catch(() => null)
    .then((answer) => Object.assign(mine, { answer, asking: null }));
  return mine.answer;
}
