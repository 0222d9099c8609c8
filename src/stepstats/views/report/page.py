"""The report as one file that needs no network."""

import base64
import gzip
import html
import os
from importlib.resources import files
from pathlib import Path

import msgspec

from stepstats.formats import output
from stepstats.formats.codecs.atomic import write_atomically
from stepstats.formats.convert import Converted
from stepstats.trace.model import Trace
from stepstats.views.report import data

# The data is base64, so no name in a trace can close its tag.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none';
  script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title} · stepstats</title>
<style>{style}</style>
<div id="app"><noscript>This report needs JavaScript.</noscript></div>
<script id="data" type="application/octet-stream">{data}</script>
<script>{script}</script>
<script type="text/plain" id="licences">{licences}</script>
</html>
"""


def report(
    trace: Trace,
    out: str | os.PathLike[str],
    *,
    base: Trace | None = None,
    title: str = "Report",
    overwrite: bool = False,
) -> Converted:
    """Write the report to `out`. With a `base`, it also shows what changed since that."""
    output.refuse_to_overwrite(Path(out), overwrite)
    content = data.of(trace, base, title)
    packed = gzip.compress(msgspec.json.encode(content), compresslevel=3, mtime=0)
    bundle = files(__package__)
    page = _PAGE.format(
        title=html.escape(title),
        data=base64.b64encode(packed).decode(),
        style=(bundle / "bundle.css").read_text("utf-8"),
        script=(bundle / "bundle.js").read_text("utf-8"),
        licences=(bundle / "LICENCES.txt").read_text("utf-8"),
    )
    write_atomically(Path(out), page.encode())
    return {"files": [str(out)], "warnings": [*content["summary"]["warnings"], *content["thinned"]]}
