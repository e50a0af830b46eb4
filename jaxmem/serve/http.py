"""The HTTP server: one POST route per operation, with the arguments of its MCP tool, and MCP at /mcp."""

import inspect
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from jaxmem.errors import InputError
from jaxmem.memory.records import ConflictError, MissingEntryError, StorageError
from jaxmem.serve.auth import AuthMiddleware
from jaxmem.serve.batcher import OverloadError
from jaxmem.serve.mcp_server import SERVER_INSTRUCTIONS, MemoryMCPServer
from jaxmem.serve.monitor import RunUnavailableError
from jaxmem.serve.schemas import MAX_BODY_BYTES, create_request_model, format_validation_error
from jaxmem.serve.service import MemoryService, OperationFn
from jaxmem.version import VERSION

HTTP_STATUS_BY_ERROR = {
    MissingEntryError: 404,
    ConflictError: 409,
    StorageError: 507,
    InputError: 422,
    OverloadError: 503,
    RunUnavailableError: 503,
}


def create_http_app(service: MemoryService, token: str = "") -> FastAPI:
    """Create the ASGI app. Without a `token`, it accepts only requests to a loopback host."""
    mcp_server = MemoryMCPServer(service)
    mcp_app = mcp_server.streamable_http_app(
        json_response=True,
        stateless_http=True,  # Clients that never close their session then leak no memory.
        # AuthMiddleware prevents DNS rebinding.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
    app = FastAPI(
        title="jaxmem",
        description=SERVER_INSTRUCTIONS,
        version=VERSION,
        redoc_url=None,
        lifespan=lambda _: mcp_server.session_manager.run(),
    )
    # This dependency only declares the token in the OpenAPI schema. AuthMiddleware checks it.
    auth = [Depends(HTTPBearer(auto_error=False))] if token else []
    for name, operation in service.get_operations().items():
        app.post(f"/{name}", name=name, operation_id=name, dependencies=auth)(_create_route(operation))
    app.get("/health", operation_id="health")(service.health)
    app.get("/metrics", operation_id="metrics", response_class=PlainTextResponse, dependencies=auth)(service.metrics)
    app.router.routes.extend(mcp_app.routes)

    async def handle_error(request: Request, error: Exception) -> JSONResponse:
        status = next(status for error_type, status in HTTP_STATUS_BY_ERROR.items() if isinstance(error, error_type))
        headers = {"Retry-After": "1"} if status == 503 else None
        return JSONResponse({"detail": service.format_client_error(error)}, status, headers)

    for error_type in HTTP_STATUS_BY_ERROR:
        app.add_exception_handler(error_type, handle_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MAX_BODY_BYTES)
    app.add_middleware(AuthMiddleware, token=token)
    return app


def _create_route(operation: OperationFn) -> OperationFn:
    async def call_operation(body: Any) -> Any:
        return await operation(**dict(body))

    return_type = inspect.signature(operation).return_annotation
    call_operation.__annotations__ = {"body": create_request_model(operation), "return": return_type}
    call_operation.__doc__ = operation.__doc__
    return call_operation


async def _handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
    return JSONResponse({"detail": format_validation_error(error.errors()[0])}, 422)
