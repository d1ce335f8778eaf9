"""Run the Python snippets of a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_page(name):
    """Run a page's snippets in order, in one namespace, and return it."""
    namespace = {"__name__": "page"}
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE)
    assert snippets
    for snippet in snippets:
        exec(compile(snippet, name, "exec"), namespace)
    return namespace


def snippets_by_title(name):
    """The one snippet of each recipe of a page. The page's opening comes first."""
    snippets = {}
    for section in re.split(r"^## ", (ROOT / name).read_text(), flags=re.MULTILINE):
        if found := re.findall(r"^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE):
            [snippets[section.split("\n")[0]]] = found
    return snippets


def run_recipes(name, *titles):
    """Run a page's opening and these recipes. Return their names, with "played": every step that `play` gave."""
    snippets = snippets_by_title(name)
    names = {"played": []}

    def noting(steps):
        for step in play(steps):
            names["played"].append(step)
            yield step

    exec(compile(next(iter(snippets.values())), name, "exec"), names)
    play, names["play"] = names["play"], noting
    for title in titles:
        exec(compile(snippets[title], title, "exec"), names)
    return names


def episodes_of(played):
    stops = [n + 1 for n, step in enumerate(played) if step[4] or step[5]]
    return [played[start:stop] for start, stop in zip([0, *stops], [*stops, len(played)], strict=True) if stop > start]


def steps_of(batch, played):
    """What was played for each row of a batch from a fresh store."""
    episodes = episodes_of(played)
    return [episodes[episode][step] for episode, step in zip(batch["episode"], batch["step"], strict=True)]
