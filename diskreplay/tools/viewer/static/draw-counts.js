// Draw the counts of the listed episodes: in all, by task and by flag.

import { $, count, counted, element, spell } from "./dom.js";
import { setListing } from "./list.js";
import { watch } from "./state.js";

watch(
  ({ counts, flagging, listing }) => [counts, flagging?.sample ?? null, listing.q],
  (counts, sample, q) => {
    if (!counts) return;
    const { episodes, steps, labelled, successes, tasks, flags } = counts;
    const totals = [element("b", {}, counted(episodes, "episode")), element("span", {}, counted(steps, "step"))];
    if (labelled) {
      totals.push(element("span", {}, element("b", {}, rate(counts)), ` success (${count(successes)} of ${count(labelled)})`));
    }
    if (labelled && labelled < episodes) totals.push(chip(q, `${counts.success_key}=`, "unlabelled", count(episodes - labelled)));
    $("#totals").replaceChildren(...totals);

    const taskKey = /^\w+$/.test(counts.task_key) ? counts.task_key : quoted(counts.task_key);
    const figures = (each) => count(each.episodes) + (each.labelled ? ` · ${rate(each)}` : "");
    const unlisted = counts.task_count - tasks.length;
    $("#tasks").replaceChildren(
      ...tasks.map((each) => chip(q, `${taskKey}=${quoted(each.task)}`, spell(each.task), figures(each))),
      ...(unlisted ? [faint(`and ${count(unlisted)} more`)] : []),
    );
    $("#flag-counts").replaceChildren(
      ...flags.map(([kind, number]) => chip(q, `flag=${quoted(kind)}`, kind, count(number), "flag")),
      ...(sample === null ? [] : [faint(`Some flags come from a sample of ${count(sample)}.`)]),
    );
  },
);

// A button that adds a term to the search, or takes it out again.
function chip(q, term, label, figures, className = "") {
  const isOn = ` ${q} `.includes(` ${term} `);
  const onclick = () => setListing({ q: (isOn ? ` ${q} `.replace(` ${term} `, " ") : `${q} ${term}`).trim() });
  const properties = { className: `chip ${className}`, title: label, ariaPressed: isOn, onclick };
  return element("button", properties, element("span", {}, label), element("small", {}, figures));
}

// It has as many decimals as it takes for only all to read 100%, and only none 0%.
function rate({ successes, labelled }) {
  const isMixed = successes > 0 && successes < labelled;
  for (let decimals = 0; ; decimals++) {
    const spelled = ((100 * successes) / labelled).toFixed(decimals);
    if (!isMixed || Number(spelled) % 100) return `${spelled}%`;
  }
}

const quoted = (value) => JSON.stringify(String(value));
const faint = (text) => element("span", { className: "faint" }, text);
