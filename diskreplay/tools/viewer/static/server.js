// Requests to the viewer's server.

import { setProblem } from "./state.js";

const PATIENCE_MS = 5000;
const SAVE_PATIENCE_MS = 20_000;
const NO_ANSWER = "The viewer does not answer. Is `diskreplay view` still running?";

// The server has answered, and said no.
class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.isOutdated = status === 409;
    this.isGone = status === 410;
  }
}

export const rest = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function request(path, query, options) {
  const parameters = new URLSearchParams(location.search); // the token, and the tag if one is open
  for (const [name, value] of Object.entries(query)) {
    if (value != null && value !== false) parameters.set(name, typeof value === "object" ? JSON.stringify(value) : value);
  }
  const response = await fetch(`api/${path}?${parameters}`, options);
  if (response.status > 501) throw new Error(response.statusText); // from a proxy on the way
  if (!response.ok) throw new Refusal(await response.text(), response.status);
  return response.headers.get("Content-Type").startsWith("multipart") ? response.formData() : response.json();
}

// A request that is dropped or never answered is made again, with ever more patience, until `signal` is aborted.
export async function get(path, query = {}, signal = new AbortController().signal) {
  for (let patience = PATIENCE_MS, pause = 100; ; pause = Math.min(2 * pause, 2000)) {
    try {
      const answer = await request(path, query, { signal: AbortSignal.any([signal, AbortSignal.timeout(patience)]) });
      signal.throwIfAborted();
      setProblem("server", null);
      return answer;
    } catch (error) {
      signal.throwIfAborted();
      setProblem("server", error instanceof Refusal ? null : `${NO_ANSWER} Trying again.`);
      if (error instanceof Refusal) throw error;
      if (error.name === "TimeoutError") patience *= 3;
    }
    await rest(pause);
  }
}

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal: AbortSignal.timeout(SAVE_PATIENCE_MS) };
  return request(path, {}, options).catch((error) => {
    throw error instanceof Refusal ? error : new Error("no answer came, so it may not have been saved.");
  });
}
