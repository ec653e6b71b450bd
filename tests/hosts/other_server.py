"""Somebody else's MCP server, with one tool. It starts quickly, as it uses no SDK."""

import json
import sys

TOOL = {
    "name": "ping",
    "description": "Answers.",
    "inputSchema": {"type": "object", "properties": {}},
    "annotations": {"readOnlyHint": True},
    "_meta": {"anthropic/alwaysLoad": True},
}

for line in sys.stdin:
    request = json.loads(line)
    results = {
        "initialize": {
            "protocolVersion": request.get("params", {}).get("protocolVersion"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "other", "version": "1"},
        },
        "tools/list": {"tools": [TOOL]},
        "tools/call": {"content": [{"type": "text", "text": "pong from the other server"}]},
    }
    if request["method"] in results:
        reply = {"result": results[request["method"]]}
    else:
        reply = {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
