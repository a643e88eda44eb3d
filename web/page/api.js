// Requests to the master. The token goes only into a header, and only this tab keeps it.

const KEY = "kaon-token";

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
  await send("api/v1/cluster", "GET", token);
  sessionStorage.setItem(KEY, token);
}

async function send(path, method, token = sessionStorage.getItem(KEY)) {
  const request = { method, headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(30_000) };
  const response = await fetch(path, request).catch(() => {
    throw new Refusal(0, "The master doesn't answer. Is it running? This page keeps trying.");
  });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Refusal(response.status, isJson ? (await response.json()).error : await response.text());
}

export async function get(route, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  return (await send(`api/v1/${route}?${query}`, "GET")).json();
}

export const post = async (route) => (await send(`api/v1/${route}`, "POST")).json();
export const metrics = async () => (await send("metrics", "GET")).text();
