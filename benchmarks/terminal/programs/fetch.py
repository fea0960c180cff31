"""Request paths from a server on the sandbox's loopback, and print each status and body."""

import http.client
import json
import sys


def get(port: int, path: str, token: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=3)
    connection.request("GET", path, headers={"X-Token": token})
    response = connection.getresponse()
    return response.status, response.read(4096).decode()


if __name__ == "__main__":
    port, requests = json.loads(sys.argv[1])
    print(json.dumps([get(port, path, token) for path, token in requests]))
