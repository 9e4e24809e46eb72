"""Child processes and the lines of JSON-RPC that they exchange, for commands, MCP servers and foreign agents.

This package owns starting and stopping a process group, and framing messages. It knows nothing of what a message
means, and imports nothing of sessions, tools or stores.
"""
