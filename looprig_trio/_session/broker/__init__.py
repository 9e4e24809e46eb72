"""How a foreign agent reaches its delegation tools: an MCP server on a private socket. It offers nothing else."""
