"""A worker's address, spelt one way."""

import re
from urllib.parse import urlsplit


def base_url(text: str) -> str:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https"):
        raise ValueError("a worker's URL begins with http:// or https://")
    if "@" in parts.netloc:
        raise ValueError("a worker's URL cannot hold credentials; use --api-key")
    if not re.fullmatch(r"[\w:-]{1,63}(\.[\w-]{1,63})*\.?", parts.hostname or "", re.ASCII):
        raise ValueError("a worker's URL needs a host, as in localhost:8001")
    path = parts.path.rstrip("/")
    if parts.port == 0 or parts.query or parts.fragment or not re.fullmatch(r"[!-~]*", path):
        raise ValueError("a worker's URL is a host, a port above 0, and perhaps a path")
    if path.endswith("/v1"):
        raise ValueError("give the worker's address without /v1")
    return f"{parts.scheme}://{parts.netloc}{path}"
