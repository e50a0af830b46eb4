"""Authentication by bearer token or, if no token is set, by a loopback Host and Origin."""

import re
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

UNAUTHENTICATED_PATHS = ("/health", "/docs", "/openapi.json")  # These expose no bank content.

_LOOPBACK_HOST_PATTERN = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_request = scope["type"] != "lifespan"
        error_response = self._check_request(scope["path"], Headers(scope=scope)) if is_request else None
        await (error_response or self._app)(scope, receive, send)

    def _check_request(self, path: str, headers: Headers) -> JSONResponse | None:
        """Return the error response for an unauthorized request, or None."""
        if self._token:
            scheme, _, credentials = headers.get("authorization", "").partition(" ")
            is_token_valid = scheme.lower() == "bearer" and compare_digest(credentials.encode("latin-1"), self._token)
            if is_token_valid or path in UNAUTHENTICATED_PATHS:
                return None
            detail = "send the service's token, as `Authorization: Bearer TOKEN`"
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": "Bearer"})
        # A web page can reach the loopback by a cross-origin request (Origin) or by DNS rebinding (Host).
        host = headers.get("host", "")
        if _LOOPBACK_HOST_PATTERN.fullmatch(host) and headers.get("origin", f"http://{host}") == f"http://{host}":
            return None
        return JSONResponse({"detail": "without a token, only programs on this machine may call"}, 403)
