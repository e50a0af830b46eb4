"""The memory server: one set of operations, exposed over HTTP and MCP."""
