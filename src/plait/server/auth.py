"""The API key."""

import base64
import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from plait.server.errors import error_response


def _offered_key(scope: Scope) -> bytes | None:
    scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        return given
    # A browser repeats Basic credentials unasked, even on another site's behalf: they only read.
    if scheme.lower() == b"basic" and scope["method"] == "GET":
        try:
            return base64.b64decode(given, validate=True).partition(b":")[2]
        except ValueError:
            return None
    return None


class RequireKey:
    """Guards every path but /health, so that a new route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, key: str, page_paths: frozenset[str] = frozenset()) -> None:
        """On `page_paths`, a browser is asked to sign in."""
        self._app, self._key, self._page_paths = app, key.encode(), page_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            given = _offered_key(scope)
            if given is None or not secrets.compare_digest(given, self._key):
                app = _refusal(scope, self._page_paths)
        await app(scope, receive, send)


def _refusal(scope: Scope, page_paths: frozenset[str]) -> ASGIApp:
    if scope["method"] != "GET" or scope["path"] not in page_paths:
        return error_response(401, "Send the API key as `Authorization: Bearer KEY`.")
    response = error_response(401, "Sign in with any user name, and the API key as the password.")
    response.headers["WWW-Authenticate"] = 'Basic realm="plait", charset="UTF-8"'
    return response
