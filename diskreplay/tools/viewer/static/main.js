// Start the page, and keep it up with the store.
//
// All that the page knows is in state.js. Actions change it: list.js, take.js, playback.js and edits.js, which
// commands.js binds to keys. The modules named draw-* only draw it, and address.js mirrors it in the address.

import { followAddress } from "./address.js";
import { bindCommands } from "./commands.js";
import "./draw-counts.js";
import "./draw-plots.js";
import "./draw-status.js";
import "./draw-table.js";
import "./draw-take.js";
import { refreshUndo } from "./edits.js";
import { refreshFlags, refreshList } from "./list.js";
import { get, rest } from "./server.js";
import { attempt, state, update } from "./state.js";
import { openFirst, refreshTake } from "./take.js";

const QUIET_MS = 2000;

// Repeat a job for as long as the page is open. A slow one rests longer, so that it leaves a recorder its processor.
async function keepDoing(job, leastRestMs, longestRestMs) {
  for (;;) {
    const began = performance.now();
    if (!document.hidden) await job();
    await rest(Math.min(Math.max(leastRestMs, 10 * (performance.now() - began)), longestRestMs));
  }
}

async function followStore() {
  if (state.loading && state.take) return; // the next take comes first, and brings the news with it
  await Promise.all([refreshList(), refreshTake(), refreshUndo()]);
  if (state.wanted === null) await openFirst();
}

// Checking every episode keeps the server busy, so it waits for a pause in the review.
async function followFlags() {
  do await rest(200);
  while (state.loading || performance.now() - state.shown.since < QUIET_MS);
  await refreshFlags();
}

await attempt("start", async () => update({ store: await get("store") }));
if (state.store) {
  bindCommands();
  await followAddress();
  keepDoing(followStore, 1000, 10_000);
  keepDoing(followFlags, 5000, 300_000);
}
