"""Puts the page, its scripts and the data into one HTML document that needs no network."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any, NamedTuple

_PAGE = files("lightning_glorot.viewer") / "page"


class Document(NamedTuple):
    html: str
    content_security_policy: str


def modules() -> dict[str, str]:
    """The page's own scripts, by file name."""
    return {p.name: p.read_text("utf-8") for p in _PAGE.iterdir() if p.name.endswith(".js")}


def as_html(data: dict[str, Any] | None) -> Document:
    """Without data, the page gets its modules and its data from the server that it came from."""
    addresses = {
        f"glorot/{name.removesuffix('.js')}": (
            f"data:text/javascript;base64,{_base64(source.encode())}" if data else f"./{name}"
        )
        for name, source in sorted(modules().items())
    }
    scripts = {
        "library": (_PAGE / "vendor" / "plotly-cartesian.min.js").read_text("utf-8"),
        "modules": json.dumps({"imports": addresses}),
        "start": 'import "glorot/main";',
    }
    hashes = (_base64(hashlib.sha256(script.encode()).digest()) for script in scripts.values())
    allowed = " ".join(
        [*(f"'sha256-{digest}'" for digest in hashes), "data:" if data else "'self'"]
    )
    policy = (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; "
        "img-src data: blob:; connect-src 'self'"
    )
    html = Template((_PAGE / "index.html").read_text("utf-8")).substitute(
        scripts,
        policy=policy,
        style=(_PAGE / "style.css").read_text("utf-8"),
        licence=(_PAGE / "vendor" / "plotly-LICENSE.txt").read_text("utf-8"),
        data=json.dumps(data).replace("<", "\\u003c"),  # No name can then end the element.
    )
    return Document(html, policy)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
