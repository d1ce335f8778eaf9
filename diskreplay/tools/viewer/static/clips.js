// An episode's steps come in clips. A clip has all that is shown of its steps, so no part can show another step.
// Its `films` have a picture for each camera, which holds the frames from top to bottom.

import { get } from "./server.js";

const CLIPS_AHEAD = 2;
const CLIPS_BEHIND = 2;

export class Clips {
  #held = [];
  #ahead = { start: 0, stop: 0 };

  constructor({ id, version }, fields, firsts) {
    this.path = `episodes/${id}/clip`;
    this.query = { version, firsts, scales: fields.cameras.map((camera) => camera.scale) };
    this.size = fields.clip_steps;
  }

  // Resolves to the clip that holds `step`, or if that has just been evicted, a later one. One step comes sooner
  // than many, so a step that is not on its way is fetched alone.
  holding(step) {
    const covering = this.#held.filter(({ start, stop }) => start <= step && step < stop);
    return (covering.find((entry) => entry.clip) ?? covering[0] ?? this.#fetch(step, step + 1)).arrival;
  }

  // Fetch the clips from `step` on, and let go of distant ones.
  readAhead(step, episodeStop) {
    const current = step - (step % this.size);
    const end = current + (CLIPS_AHEAD + 1) * this.size;
    this.#drop(({ start, stop }) => stop <= current - CLIPS_BEHIND * this.size || start >= end);
    this.#ahead = { start: current, stop: Math.min(end, episodeStop) };
    this.#fetchNext();
  }

  stopReadingAhead() {
    this.#ahead = { start: 0, stop: 0 };
  }

  close() {
    this.stopReadingAhead();
    this.#drop(() => true);
  }

  // One at a time, so that an edit or the next take never waits behind several.
  #fetchNext() {
    if (this.#held.some((entry) => !entry.clip)) return;
    for (let start = this.#ahead.start; start < this.#ahead.stop; start += this.size) {
      const stop = Math.min(start + this.size, this.#ahead.stop);
      if (!this.#held.some((entry) => entry.start <= start && stop <= entry.stop)) return this.#fetch(start, stop);
    }
  }

  #fetch(start, stop) {
    const entry = { start, stop, controller: new AbortController(), clip: null };
    entry.arrival = this.#load(entry);
    entry.arrival.then(
      () => entry.stop === stop && this.#fetchNext(), // a shorter one means that the episode has been trimmed
      () => this.#drop((each) => each === entry), // whoever needs it asks again, and hears why
    );
    this.#held.push(entry);
    return entry;
  }

  async #load(entry) {
    const form = await get(`${this.path}/${entry.start}/${entry.stop}`, this.query, entry.controller.signal);
    const [values, ...pictures] = form.getAll("part");
    const films = await Promise.all(pictures.map((picture) => createImageBitmap(picture)));
    entry.clip = { ...JSON.parse(await values.text()), films };
    entry.stop = entry.clip.stop;
    return entry.clip;
  }

  #drop(isUnwanted) {
    for (const entry of this.#held.filter(isUnwanted)) entry.controller.abort();
    this.#held = this.#held.filter((entry) => !isUnwanted(entry));
  }
}

export const frameOf = (clip, step) => ({ clip, step: Math.max(clip.start, Math.min(clip.stop - 1, step)) });
