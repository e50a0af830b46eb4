"""Server startup: validate the arguments, load the run, warm up, then listen."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from ipaddress import ip_address
from pathlib import Path

import uvicorn

from jaxmem.errors import InputError
from jaxmem.serve.backend import MemoryBackend
from jaxmem.serve.http import create_http_app
from jaxmem.serve.mcp_server import MemoryMCPServer
from jaxmem.serve.service import MemoryService
from jaxmem.utils.progress import console

MIN_TOKEN_LENGTH = 16
MAX_CONNECTIONS = 1024
KEEP_ALIVE_SECONDS = 75  # Above clients' idle timeouts, so that no request is sent on a closing connection.


def serve_http(run: str | Path, overrides: Sequence[str], host: str, port: int, token: str, warm: bool = True) -> None:
    with bind_socket(host, port, token) as listener, _open_service(run, overrides, warm) as service:
        run_http_server(service, listener, token)


def serve_stdio(run: str | Path, overrides: Sequence[str], warm: bool = True) -> None:
    with _open_service(run, overrides, warm) as service:
        MemoryMCPServer(service).run()


def bind_socket(host: str, port: int, token: str) -> socket.socket:
    """Validate `host` and `token`, and return a bound socket that is not listening yet."""
    if token and not (len(token) >= MIN_TOKEN_LENGTH and all("!" <= character <= "~" for character in token)):
        raise InputError(f"JAXMEM_TOKEN must be at least {MIN_TOKEN_LENGTH} ASCII characters, with no spaces")
    try:
        address = ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError as error:
        raise InputError(f"--host {host}: expected an IP address, such as 127.0.0.1 or 0.0.0.0") from error
    if not (token or address.is_loopback):
        raise InputError(f"--host {host} is open to other machines, so it needs a secret in JAXMEM_TOKEN")
    # asyncio sets TCP_NODELAY only if the socket's protocol is explicit.
    listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((str(address), port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def run_http_server(service: MemoryService, listener: socket.socket, token: str = "") -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress."""
    config = uvicorn.Config(
        create_http_app(service, token),
        log_level="warning",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ws="none",
    )
    listener.listen()
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    console.print(f"Serving at {url}, with MCP at /mcp and API documentation at /docs")
    uvicorn.Server(config).run([listener])


@contextmanager
def _open_service(run: str | Path, overrides: Sequence[str], warm: bool) -> Iterator[MemoryService]:
    backend = MemoryBackend.open(run, overrides)
    with closing(MemoryService(backend)) as service:
        if backend.evolver_kind == "none":
            console.print("This run has no evolver: without a teacher, episodes are recorded and change no text")
        if warm:
            console.print("Compiling for all request shapes; with --no-warm, each shape compiles on first use")
            backend.warm_up()
        del backend  # A reload must be able to free it.
        service.service_metrics.register_compilation_listener()
        yield service
