"""Write one HTML page that shows what is in a store and what may be wrong with it."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from humanize import naturalsize

from diskreplay.errors import InvalidInput
from diskreplay.formats.new_store import PathLike
from diskreplay.storage.atomic import published
from diskreplay.store.view import View, handle_of
from diskreplay.text import counted, first_few
from diskreplay.tools.describe import describe
from diskreplay.tools.flags.find import COLUMNS, SUSPECTED_EPISODES, Findings, Index, find_flags
from diskreplay.tools.output import reading
from diskreplay.tools.report import charts, examples
from diskreplay.tools.report.ranges import Ranges, field_ranges
from diskreplay.tree import Key, name_of

CHARTED_EPISODES = 1_000_000
DIMENSIONS_LISTED = 64
FLAGS_LISTED = 20
"""For each kind of flag."""

_FLAG_WARNINGS = {
    "idle start": "Episodes that start idle",
    "idle end": "Episodes that end idle",
    "frozen camera": "Episodes with a frozen camera",
    "unusual length": "Episodes of unusual length",
}


def report(source: View | PathLike, out: PathLike) -> list[str]:
    """Write one HTML page of charts and warnings about a store. It has no scripts and loads nothing else.

    It shows returns, lengths, each dimension's range and a few episodes. It warns of NaNs, infinities and constant
    dimensions, and flags episodes that start or end idle, have a frozen camera, have an unusual length, or are
    duplicates.

    The whole episode index is read. Of large step data a seeded sample is read, and the page says how much. The store
    may be recorded meanwhile: positions are those at the start, and episodes that are evicted are passed over.

    An episode is flagged as:

    - Idle at its start or end, if its floats, images aside, stay within 0.5% of their range for 10 steps and a tenth of
      its length.
    - Not finite, if its return or a field that is not an image has a NaN or an infinity.
    - A duplicate, if its observations, actions and rewards equal an earlier one's.
    - Having a frozen camera, if a frame repeats exactly for 10 steps while the action or state changes, or throughout.
    - Of unusual length, if among 8 or more it is far outside the quartiles, and under half or over twice the median.

    The first three checks read at most 10,000 episodes or 128 MiB, and that of cameras 16 frames of each of 500
    episodes, or 1 GiB. Ranges come from 10,000 random steps once a store passes 128 MiB.

    Args:
        source: A store, a view or the path of a store.
        out: The page, whose name must end in .html. An earlier one is replaced.

    Returns:
        The page's warnings.

    Raises:
        InvalidInput: `out` is not the name of a page.

    Example:
        ```python
        for warning in dr.report("walker.zarr", "walker.html"):
            print(warning)
        ```
    """
    page = Path(out).expanduser()
    _check_target(page)
    with reading(source) as view, np.errstate(all="ignore"):
        content = _gather(view)
    with published([page], _check_target) as (draft,):
        draft.write_text(_render(content), encoding="utf-8", errors="backslashreplace")
    return content["warnings"]


def _check_target(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise InvalidInput(f"{out} cannot be the report. Give a file name that ends in .html.")


def _render(content: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, size=naturalsize, counted=counted)
    return environment.get_template("report.html").render(content)


def _gather(view: View) -> dict[str, Any]:
    """Return the template's variables."""
    handle_of(view).refresh()  # what another handle has deleted must not be shown
    index = view.episodes.columns(COLUMNS)
    episodes = len(index["id"])
    content = {"name": view.path.name, "summary": describe(view)}
    if not episodes:
        return content | {"warnings": ["There are no steps."], "segments": []}

    ranges = field_ranges(view, index["id"])
    constant = [key for key, each in ranges.items() if each.constant == ["all"]]
    findings = find_flags(view, index, ignore=constant)
    stride = math.ceil(episodes / CHARTED_EPISODES)
    segments = {"expert": index["expert"], "online": ~index["expert"]}
    return content | {
        "warnings": [*_field_warnings(ranges), *_episode_warnings(index["return"], findings)],
        "sampled": any(each.sampled for each in ranges.values()),
        "episodes": episodes,
        "findings": findings,
        "flags": _flag_rows(index, findings),
        "latest": SUSPECTED_EPISODES if episodes > SUSPECTED_EPISODES else None,
        "stride": stride,
        "segments": [_segment(view, index, name, rows, stride) for name, rows in segments.items() if rows.any()],
        "ranges": {name_of(key): _range_table(each) for key, each in ranges.items()},
    }


def _segment(view: View, index: Index, name: str, rows: np.ndarray, stride: int) -> dict[str, Any]:
    returns = index["return"][rows]
    is_tied = len(returns) > 1 and bool((returns == returns[0]).all())
    drawn = [charts.histogram("Lengths", "steps", index["length"][::stride], rows[::stride], name)]
    if not is_tied:
        drawn.insert(0, charts.histogram("Returns", "return", index["return"][::stride], rows[::stride], name))
        drawn.append(charts.trend("Returns over time", f"{name} episode, oldest first", returns, name))

    episodes = []
    for position, role in examples.choose(index, np.flatnonzero(rows)).items():
        episode = examples.draw(view, index["id"][position])
        if episode is not None:
            episodes.append(episode | {"position": position, "role": role})
    return {"name": name, "common_return": returns[0] if is_tied else None, "charts": drawn, "episodes": episodes}


def _range_table(ranges: Ranges) -> dict[str, Any]:
    """Give each of a field's first dimensions a row, with its range as a bar on an axis that they share."""
    values = np.stack([ranges.low, ranges.total / ranges.count, ranges.high], axis=1)[:DIMENSIONS_LISTED]
    bars = np.nan_to_num(charts.Axis.over(values)(values)).round(1)
    rows = zip(ranges.labels, values.tolist(), bars.tolist(), strict=False)
    return {"rows": list(rows), "hidden": len(ranges.labels) - len(values), "sampled": ranges.sampled}


def _flag_rows(index: Index, findings: Findings) -> list[dict[str, Any]]:
    listed: Counter[str] = Counter()
    rows = []
    for flag in findings.flags:
        listed[flag.kind] += 1
        if listed[flag.kind] <= FLAGS_LISTED:
            rows.append({"id": index["id"][flag.position], "flag": flag})
    return rows


def _field_warnings(ranges: dict[Key, Ranges]) -> Iterator[str]:
    for key, each in ranges.items():
        name = name_of(key)
        scope = f" in the {each.sampled:,} steps sampled" if each.sampled else ""
        if each.nans:
            yield f"{name} has {counted(each.nans, 'NaN value')}{scope}."
        if each.infinities:
            yield f"{name} has {counted(each.infinities, 'infinite value')}{scope}."
        if each.constant == ["all"]:
            yield f"{name} is constant{scope}: always {_number(each.low[0])}."
        elif each.constant:
            yield f"{name} has constant dimensions{scope}: {first_few(each.constant)}."


def _episode_warnings(returns: np.ndarray, findings: Findings) -> Iterator[str]:
    broken = np.flatnonzero(~np.isfinite(returns)).tolist()
    if broken:
        yield f"Episodes with a NaN or infinite return: {first_few(broken)}."
    for kind, title in _FLAG_WARNINGS.items():
        positions = sorted({flag.position for flag in findings.flags if flag.kind == kind})
        if positions:
            yield f"{title}: {first_few(positions)}."
    if findings.duplicates:
        groups = [
            " = ".join(map(str, group if len(group) <= 4 else [*group[:4], "..."])) for group in findings.duplicates
        ]
        copies = sum(len(group) - 1 for group in findings.duplicates)
        yield f"{counted(copies, 'duplicate episode')}, by position: {first_few(groups)}."


def _number(value: float | None) -> str:
    if value is None or not np.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:,.4g}"
