"""What OpenClaw spawns for `exec`. It stands in for a command that runs in an episode's sandbox.

Killing it hangs up on the host, which kills the command. `_socket` imports in a tenth of `socket`'s time.
"""

import _socket
import sys

port, path, body = int(sys.argv[1]), sys.argv[2], sys.argv[3].encode()
connection = _socket.socket()
connection.connect(("127.0.0.1", port))
head = f"POST {path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n"
connection.sendall(head.encode() + body)

with open(connection.fileno(), "rb", closefd=False) as response:
    if b" 200 " not in response.readline():
        sys.exit("The sandbox is gone.")
    while response.readline().strip():
        pass
    while header := response.read(5):
        kind, number = header[0], int.from_bytes(header[1:])
        if kind == 0:
            sys.exit(number)
        output = sys.stdout.buffer if kind == 1 else sys.stderr.buffer
        output.write(response.read(number))
        output.flush()
sys.exit(255)
