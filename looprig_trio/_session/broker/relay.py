"""What a foreign agent runs as its MCP server: it joins its stdin and stdout to the broker's socket.

It is run by its path and imports only the standard library, so it starts quickly in any environment.
"""

import os
import socket
import sys
import threading
from contextlib import suppress

SOCKET, TOKEN = "LOOPRIG_BROKER_SOCKET", "LOOPRIG_BROKER_TOKEN"


def _forward_stdin(broker: socket.socket) -> None:
    with suppress(OSError):
        broker.sendall(f"{os.environ[TOKEN]}\n".encode())
        while data := os.read(0, 65536):
            broker.sendall(data)
        broker.shutdown(socket.SHUT_WR)


def main() -> None:
    broker = socket.socket(socket.AF_UNIX)
    try:
        broker.connect(os.environ[SOCKET])
    except OSError as error:
        sys.exit(f"The session that offered these tools has stopped: {error}")
    threading.Thread(target=_forward_stdin, args=[broker], daemon=True).start()
    with suppress(ConnectionError), open(1, "wb") as stdout:
        while data := broker.recv(65536):
            stdout.write(data)
            stdout.flush()


if __name__ == "__main__":
    main()
