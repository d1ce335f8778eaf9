"""Give a browser the viewer's link without putting it on a command line, which every user of the machine can read."""

import html
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={link}">
<title>diskreplay</title>
<a href="{link}">Open the viewer</a>
"""


@contextmanager
def private_redirect(link: str) -> Iterator[str]:
    """Give the address of a page that leads to `link`. Only this user can read it, and only until the block ends."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="diskreplay-", suffix=".html") as page:
        page.write(_PAGE.format(link=html.escape(link)))
        page.flush()
        yield Path(page.name).as_uri()
