"""An MCP server without dependencies, for a task's container: `stdio`, or HTTP and SSE on port 8000."""

import json
import os
import queue
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("shout", "exit")]
events = queue.Queue()


def answer(request):
    parameters = request.get("params", {})
    if request["method"] == "initialize":
        info = {"name": "test", "version": "1"}
        body = {
            "result": {"protocolVersion": "2025-03-26", "capabilities": {"tools": {}}, "serverInfo": info}
        }
    elif request["method"] == "tools/list":
        body = {"result": {"tools": TOOLS}}
    elif request["method"] != "tools/call":
        body = {"error": {"code": -32601, "message": "Unknown method"}}
    elif parameters["name"] == "exit":
        os._exit(1)
    else:
        body = {"result": {"content": [{"type": "text", "text": parameters["arguments"]["text"].upper()}]}}
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}) if "id" in request else ""


class Handler(BaseHTTPRequestHandler):
    def start(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.start(200 if self.path == "/sse" else 405, "text/event-stream")
        if self.path == "/sse":
            self.wfile.write(b"event: endpoint\ndata: /messages\n\n")
            while True:
                self.wfile.write(f"event: message\ndata: {events.get()}\n\n".encode())

    def do_POST(self):
        text = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        if text and self.path == "/messages":
            events.put(text)
            text = ""
        self.start(200 if text else 202, "application/json")
        self.wfile.write(text.encode())


if sys.argv[1:] == ["stdio"]:
    print("Starting", flush=True)
    for line in sys.stdin:
        print(answer(json.loads(line)), flush=True)
else:
    ThreadingHTTPServer(("", 8000), Handler).serve_forever()
