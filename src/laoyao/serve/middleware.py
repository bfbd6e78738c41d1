"""ASGI middleware for access control, request metrics and the cancellation of sequences."""

import hmac
import time
from http import HTTPStatus
from urllib.parse import urlsplit

import prometheus_client as prometheus
from fastapi import Request
from fastapi.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from laoyao.serve.lifecycle import is_loopback
from laoyao.serve.schemas import ApiError

UNAUTHENTICATED_PATHS = ("/", "/health")


def create_error_response(error: ApiError) -> Response:
    """Return the JSON response for `error`."""
    headers = {"Retry-After": "1"} if error.status_code == HTTPStatus.TOO_MANY_REQUESTS else None
    return JSONResponse(error.body, error.status_code, headers)


class AccessControlMiddleware:
    """Rejects cross-origin requests, DNS rebinding, and requests without the API key if there is one."""

    def __init__(self, app: ASGIApp, api_key: str | None, listens_on_loopback: bool) -> None:
        self._app = app
        self._api_key = api_key
        # With DNS rebinding, another site resolves its own name to this machine, and so passes the origin check.
        self._requires_loopback_host = listens_on_loopback and not api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._validate_origin(request)
            self._validate_api_key(request)
        except ApiError as error:
            await create_error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _validate_origin(self, request: Request) -> None:
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        try:
            is_cross_origin = origin is not None and urlsplit(origin).netloc != host
            is_dns_rebinding = self._requires_loopback_host and not is_loopback(urlsplit(f"//{host}").hostname or "")
        except ValueError:
            raise ApiError(HTTPStatus.BAD_REQUEST, "the Host or Origin header is not a valid address") from None
        if is_cross_origin or is_dns_rebinding:
            raise ApiError(HTTPStatus.FORBIDDEN, "the Host or Origin header names another site, which is not allowed")

    def _validate_api_key(self, request: Request) -> None:
        if not self._api_key or request.scope["path"] in UNAUTHENTICATED_PATHS:
            return
        authorization = request.headers.get("authorization", "").encode("latin-1")
        if not hmac.compare_digest(authorization, f"Bearer {self._api_key}".encode()):
            raise ApiError(HTTPStatus.UNAUTHORIZED, "send the API key as 'Authorization: Bearer KEY'")


class MetricsMiddleware:
    """Records the status and the duration of every request in a Prometheus registry."""

    def __init__(self, app: ASGIApp, registry: prometheus.CollectorRegistry) -> None:
        self._app = app
        self._request_counter = prometheus.Counter(
            "laoyao_requests", "Requests, by status.", ["status"], registry=registry
        )
        self._duration_histogram = prometheus.Histogram(
            "laoyao_request_seconds", "Time to the last byte.", registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._request_counter.labels(message["status"]).inc()
            await send(message)

        start_time = time.monotonic()
        try:
            await self._app(scope, receive, send_and_count)
        finally:
            self._duration_histogram.observe(time.monotonic() - start_time)


class CancellationMiddleware:
    """Cancels the sequences in `request.state.sequences` when the request ends for any reason, to free their slots."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.sequences = []
        try:
            await self._app(scope, receive, send)
        finally:
            for sequence in request.state.sequences:
                sequence.is_cancelled = True
