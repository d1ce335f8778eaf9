// Keep the search, the sort, the episode and the step in the address, so that reload, Back and a shared link work.

import { setListing } from "./list.js";
import { seek } from "./playback.js";
import { state, watch } from "./state.js";
import { open, openFirst } from "./take.js";

const STEP_PAUSE_MS = 200; // browsers limit how often the address may change

// A ring lists its newest episodes first, since its oldest are about to go.
const usualSort = () => (state.store.ring ? "-position" : "+position");

export function addressOf({ listing, wanted, step }) {
  const sort = (listing.descending ? "-" : "+") + listing.sort;
  const parts = { q: listing.q || null, sort: sort === usualSort() ? null : sort.replace(/^\+(?![+-])/, ""), id: wanted, step: step || null };
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== null))}`;
}

function parsed(hash) {
  const parts = new URLSearchParams(hash.slice(1));
  const sort = parts.get("sort") || usualSort();
  const number = (name) => (/^\d{1,15}$/.test(parts.get(name)) ? Number(parts.get(name)) : null);
  const listing = { q: parts.get("q") ?? "", sort: sort.replace(/^[+-]/, ""), descending: sort.startsWith("-") };
  return { listing, wanted: number("id"), step: number("step") ?? 0 };
}

async function goTo({ listing, wanted, step }) {
  const listed = setListing(listing, wanted);
  if (wanted === null) await listed.then(openFirst);
  else if (wanted === state.take?.facts.id && !state.loading) seek(step);
  else await Promise.all([open(wanted, { step }), listed]);
}

let timer = null;
let wasSearching = false;

// Another episode, sort or search is a new entry for Back. Another step, or more of one search, is not.
function write() {
  const before = parsed(location.hash);
  const { listing, wanted } = state;
  const isSearching = listing.q !== before.listing.q;
  const isResorted = listing.sort !== before.listing.sort || listing.descending !== before.listing.descending;
  const hasMoved = isResorted || (wanted !== before.wanted && before.wanted !== null);
  history[hasMoved || (isSearching && !wasSearching) ? "pushState" : "replaceState"](null, "", addressOf(state));
  if (hasMoved || isSearching) wasSearching = !hasMoved && document.activeElement.matches("#search");
}

function writeSoon() {
  timer ??= setTimeout(() => {
    timer = null;
    write();
  }, STEP_PAUSE_MS);
}

export function followAddress() {
  addEventListener("popstate", () => {
    wasSearching = false;
    goTo(parsed(location.hash));
  });
  const arrival = goTo(parsed(location.hash));
  watch(({ listing, wanted }) => [listing, wanted], write);
  watch(({ step }) => [step], writeSoon);
  return arrival;
}
