"""The server's ASGI application: its routes, wrapped in the middleware."""

import time
from http import HTTPStatus
from pathlib import Path
from typing import cast

import prometheus_client as prometheus
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from laoyao.serve.middleware import (
    AccessControlMiddleware,
    CancellationMiddleware,
    MetricsMiddleware,
    create_error_response,
)
from laoyao.serve.model import ServedModel
from laoyao.serve.protocols.megatron import MegatronHandler
from laoyao.serve.protocols.openai import OpenAIHandler
from laoyao.serve.scheduler import Scheduler
from laoyao.serve.schemas import (
    ApiError,
    ChatBody,
    ClientDisconnectedError,
    CompletionBody,
    InvalidRequestError,
    MegatronBody,
    RequestBody,
)

MAX_BODY_MIB = 8
MAX_BODY_BYTES = MAX_BODY_MIB * 2**20
CONTENT_SECURITY_POLICY = "default-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'"


def _handle_api_error(_request: Request, error: Exception) -> Response:
    return create_error_response(cast(ApiError, error))


async def _read_body(request: Request) -> bytearray:
    """Read the body, and stop as soon as its declared or received size exceeds `MAX_BODY_BYTES`."""
    declared_size = int(request.headers.get("content-length", 0))
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if max(len(body), declared_size) > MAX_BODY_BYTES:
                raise ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have at most {MAX_BODY_MIB} MiB")
    except ClientDisconnect:
        raise ClientDisconnectedError from None
    return body


async def _parse_body[BodyT: RequestBody](request: Request, schema: type[BodyT]) -> BodyT:
    body = await _read_body(request)
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        first_error = error.errors(include_input=False, include_url=False)[0]
        field_name = str(first_error["loc"][0]) if first_error["loc"] else "body"
        raise InvalidRequestError(field_name, first_error["msg"]) from None


def _create_metrics_registry(scheduler: Scheduler) -> prometheus.CollectorRegistry:
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)
    gauges = (
        ("laoyao_running_sequences", "Sequences that occupy a slot.", lambda: len(scheduler.running)),
        ("laoyao_waiting_sequences", "Sequences in the queue.", lambda: len(scheduler.waiting)),
        ("laoyao_generated_tokens", "Tokens generated since the start.", lambda: scheduler.generated_token_count),
    )
    for name, description, get_value in gauges:
        prometheus.Gauge(name, description, registry=registry).set_function(get_value)
    return registry


def _add_generation_routes(app: FastAPI, scheduler: Scheduler) -> None:
    megatron_handler = MegatronHandler(scheduler)
    openai_handler = OpenAIHandler(scheduler)

    @app.put("/api")
    async def generate_text(request: Request) -> Response:
        return await megatron_handler.generate_text(await _parse_body(request, MegatronBody), request)

    @app.post("/v1/completions")
    async def create_completion(request: Request) -> Response:
        return await openai_handler.create_completion(await _parse_body(request, CompletionBody), request)

    @app.post("/v1/chat/completions")
    async def create_chat_completion(request: Request) -> Response:
        return await openai_handler.create_chat_completion(await _parse_body(request, ChatBody), request)


def _add_read_only_routes(app: FastAPI, served_model: ServedModel, registry: prometheus.CollectorRegistry) -> None:
    page_html = Path(__file__).with_name("page.html").read_text("utf-8")
    model_description = {
        "id": served_model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "laoyao",
        "max_model_len": served_model.context_length,
    }

    @app.get("/")
    def get_page() -> Response:
        return HTMLResponse(page_html, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    @app.get("/health")
    def get_health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/v1/models")
    def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [model_description]})

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)


def create_app(scheduler: Scheduler, api_key: str | None, listens_on_loopback: bool) -> ASGIApp:
    """Return the application. With `api_key=None`, requests need no authentication."""
    registry = _create_metrics_registry(scheduler)
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(ApiError, _handle_api_error)
    _add_generation_routes(app, scheduler)
    _add_read_only_routes(app, scheduler.served_model, registry)
    protected_app = AccessControlMiddleware(CancellationMiddleware(app), api_key, listens_on_loopback)
    return MetricsMiddleware(protected_app, registry)  # outermost, so that it also counts rejected requests
