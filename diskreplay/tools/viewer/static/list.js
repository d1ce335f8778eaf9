// Load the table and its counts. The server filters, sorts and pages it.

import { get } from "./server.js";
import { abandon, attempt, state, update, updateChanged } from "./state.js";

// Search or sort. The table shows the page of the episode `around`, or else its first.
export function setListing(changes, around = null) {
  const listing = { ...state.listing, ...changes };
  const isResorted = listing.sort !== state.listing.sort || listing.descending !== state.listing.descending;
  updateChanged({ listing });
  update({ turn: { offset: 0, around } });
  if (isResorted) refreshCursor();
  const listed = refreshPage();
  listed.then(refreshCounts);
  return listed;
}

export function turnPage(direction) {
  if (!state.page) return;
  const offset = state.page.offset + direction * state.page.size;
  if (offset < 0 || offset >= state.page.total) return;
  update({ turn: { offset } });
  refreshPage();
}

export function turnTo(id) {
  update({ turn: { offset: state.page?.offset ?? 0, around: id } });
  return refreshList();
}

export async function refreshList() {
  await refreshPage();
  await refreshCounts();
}

function refreshPage() {
  return attempt("search", async (signal) => {
    const { listing, turn } = state;
    const page = await get("episodes", { ...listing, ...turn }, signal);
    updateChanged({ page: { ...page, listing }, turn: { offset: page.offset } });
  });
}

function refreshCounts() {
  return attempt("counts", async (signal) => {
    if (!state.problems.search) updateChanged({ counts: await get("summary", { q: state.listing.q }, signal) });
  });
}

export async function refreshFlags() {
  const before = state.flagging;
  await attempt("flags", async (signal) => updateChanged({ flagging: await get("flags", {}, signal) }));
  if (state.flagging !== before) await refreshList();
}

// Note where the wanted episode is in the order. The review goes on from there, whatever becomes of that episode.
export function refreshCursor() {
  abandon("cursor");
  update({ cursor: null });
  if (state.wanted === null) return;
  attempt("cursor", async (signal) => {
    const cursor = await get(`episodes/${state.wanted}/cursor`, state.listing, signal).catch(() => null);
    if (!signal.aborted) update({ cursor });
  });
}
