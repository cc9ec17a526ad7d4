"""The API key."""

import secrets

from starlette.types import ASGIApp, Receive, Scope, Send

from plait.server.errors import error_response


class RequireKey:
    """Guards every path but /health, so that a new route cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health":
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not secrets.compare_digest(given, self._key):
                app = error_response(401, "Send the API key as `Authorization: Bearer KEY`.")
        await app(scope, receive, send)
