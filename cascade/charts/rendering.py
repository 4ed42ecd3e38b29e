"""Charts that show with no network, on GitHub too, and that nbval can check."""

import base64
import hashlib
import json
from typing import Any

import altair as alt
import vl_convert

_SCALE = 2


def enable_offline() -> None:
    """Show Altair charts as pictures. Altair's own output needs a CDN, and is blank without one."""
    alt.renderers.register("cascade", _render)
    alt.renderers.enable("cascade")


def _render(spec: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    png = vl_convert.vegalite_to_png(spec, scale=_SCALE)
    width = int.from_bytes(png[16:20]) // _SCALE  # from the PNG's header
    bundle = {"image/png": base64.b64encode(png).decode(), "text/plain": _describe(spec)}
    return bundle, {"image/png": {"width": width}}


def _describe(spec: dict[str, Any]) -> str:
    """Text that changes exactly when the data does, because nbval does not compare pictures."""
    rows = sorted(
        json.dumps({key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()})
        for dataset in spec.get("datasets", {}).values()
        for row in dataset
    )
    return f"<chart of {len(rows)} rows, digest {hashlib.sha256(''.join(rows).encode()).hexdigest()[:12]}>"
