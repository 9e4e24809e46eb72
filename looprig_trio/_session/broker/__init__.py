"""How a foreign agent reaches its delegation tools: an MCP server on a private socket.

It owns that socket and its connections. It offers those tools and nothing else, and publishes no event.
"""
