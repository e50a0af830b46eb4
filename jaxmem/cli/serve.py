"""`jaxmem serve`."""

import os
from typing import Annotated

import typer

from jaxmem.cli.run import OverridesOption


def serve_memory(
    run: Annotated[str, typer.Argument(help="The directory of a finished run or of an export.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 selects a free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The IP address to listen on. A non-loopback address requires a secret in JAXMEM_TOKEN.")
    ] = "127.0.0.1",
    mcp: Annotated[bool, typer.Option("--mcp", help="Serve MCP on standard input and output instead of HTTP.")] = False,
    warm: Annotated[
        bool | None, typer.Option(help="Compile before the first request. On by default, except with --mcp.")
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Serve a memory over HTTP and MCP, so that agents can recall entries and record episodes."""
    from jaxmem.config.extras import validate_installed

    validate_installed(["serve"])
    from jaxmem.serve.launch import serve_http, serve_stdio

    if mcp:
        serve_stdio(run, overrides or (), warm is True)
    else:
        serve_http(run, overrides or (), host, port, os.environ.get("JAXMEM_TOKEN", ""), warm is not False)
