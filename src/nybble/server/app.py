"""The routes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from nybble.engine.checks import show
from nybble.protocol import CHAT_URL, COMPLETIONS_URL, ApiError, Service
from nybble.server.access import guarded
from nybble.server.admission import Admission
from nybble.server.completions import Completions
from nybble.server.metrics import Metrics
from nybble.server.responses import error_response, internal_error, json_response
from nybble.server.settings import Settings

if TYPE_CHECKING:
    from nybble.llm import LLM

_GENERATING = (CHAT_URL, COMPLETIONS_URL)
_ROUTES = (*_GENERATING, "/v1/models", "/health", "/metrics", "/")
_READ = ["GET", "HEAD"]
# Not `mimetypes`, which on Windows may call a script plain text.
_PAGE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",
}


def create_app(
    llm: LLM, defaults: Mapping[str, Any], settings: Settings, admission: Admission
) -> ASGIApp:
    """For HTTP scopes alone. `defaults` are generation options."""
    model = llm._open()
    service = Service(llm, model.name, defaults)
    metrics = Metrics(model.engine, admission)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    for url in _GENERATING:
        endpoint = Completions(url, service, admission, metrics, settings)
        app.router.routes.append(Route(url, endpoint, methods=["POST"]))

    @app.api_route("/v1/models", methods=_READ)
    async def list_models() -> Response:
        return json_response(service.models())

    @app.api_route("/v1/models/{name:path}", methods=_READ)
    async def describe_model(name: str) -> Response:
        return json_response(service.model(name))

    @app.api_route("/health", methods=_READ)
    async def health() -> Response:
        admission.check_open()
        if fault := llm._gpu_fault():
            raise ApiError(503, fault, type="server_error", code="unavailable")
        return json_response({"status": "ok"})

    @app.api_route("/metrics", methods=_READ)
    async def report_metrics(request: Request) -> Response:
        encoder, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encoder(metrics.registry), media_type=media_type)

    _add_page(app)
    return metrics.counting(guarded(app, settings), _ROUTES)


def _add_page(app: FastAPI) -> None:
    files = {
        path.name: (path.read_bytes(), _PAGE_TYPES[path.suffix])
        for path in Path(__file__).with_name("page").glob("*")
        if path.suffix in _PAGE_TYPES
    }

    @app.api_route("/page/{name}", methods=_READ)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    @app.api_route("/", methods=_READ)
    async def page() -> Response:
        return await page_file("index.html")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error_response(error)
    if not isinstance(error, HTTPException):
        return error_response(internal_error())
    path = show(request.scope["path"])
    if error.status_code == 405 and error.headers:
        message = f"{path} takes {error.headers['Allow']}, not {show(request.method)}."
        return error_response(ApiError(405, message, code="method_not_allowed"), error.headers)
    message = f"There is nothing at {path}. The routes are {', '.join(_ROUTES)}."
    return error_response(ApiError(error.status_code, message, code="unknown_url"))
