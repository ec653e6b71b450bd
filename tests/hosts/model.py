"""A scripted model on loopback. The test is handed each request, and says what to answer."""

import contextlib
import itertools
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

_numbers = itertools.count(1)


class Call(NamedTuple):
    tool: str
    arguments: dict
    #: Codex has an MCP server's tools in a namespace.
    namespace: str | None = None


class Anthropic:
    """Anthropic's Messages API."""

    @staticmethod
    def tools(request):
        return [it["name"] for it in request.get("tools", ()) if not it.get("defer_loading")]

    @staticmethod
    def last_result(request):
        lists = (it["content"] for it in request["messages"] if isinstance(it["content"], list))
        results = [part for parts in lists for part in parts if part["type"] == "tool_result"]
        return results[-1]["content"]

    @staticmethod
    def events(call):
        number, usage = next(_numbers), {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": []}
        if call:
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": call.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        else:
            block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": "done"}
        ending = {"stop_reason": "tool_use" if call else "end_turn"}
        return [
            {"type": "message_start", "message": message | {"model": "scripted", "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": usage},
            {"type": "message_stop"},
        ]


class Responses:
    """OpenAI's Responses API."""

    @staticmethod
    def tools(request):
        given = [*request.get("tools", ())]
        given += [tool for item in request.get("input", ()) for tool in item.get("tools", ())]
        names = [it.get("name", it["type"]) for it in given]
        return names + [
            f"{it['name']}.{inner['name']}" for it in given for inner in it.get("tools", ())
        ]

    @staticmethod
    def last_result(request):
        return [it for it in request["input"] if it["type"] == "function_call_output"][-1]["output"]

    @staticmethod
    def events(call):
        number = next(_numbers)
        if call:
            item = {"type": "function_call", "call_id": f"call_{number}", "name": call.tool}
            item |= {"arguments": json.dumps(call.arguments), "namespace": call.namespace}
        else:
            content = [{"type": "output_text", "text": "done"}]
            item = {"type": "message", "role": "assistant", "content": content}
        response = {"id": f"resp_{number}"}
        return [
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response},
        ]


class Google:
    """Google's generateContent API."""

    @staticmethod
    def tools(request):
        groups = request.get("tools", ())
        return [it["name"] for group in groups for it in group.get("functionDeclarations", ())]

    @staticmethod
    def last_result(request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [part for part in parts if "functionResponse" in part][-1]["functionResponse"]

    @staticmethod
    def events(call):
        part = {"text": "done"}
        if call:
            part = {"functionCall": {"name": call.tool, "args": call.arguments}}
        content = {"role": "model", "parts": [part]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


class Model:
    def __init__(self, dialect):
        self.dialect = dialect
        self.requests = queue.SimpleQueue()
        #: A `Call`, or None to end the turn.
        self.answers = queue.SimpleQueue()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.answers.put(None)
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server.model
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not (request.get("stream") or "streamGenerateContent" in self.path):
            self.send_error(404)
            return

        # A request with no tools is the host's own business, such as a title for the session.
        call = None
        if model.dialect.tools(request):
            model.requests.put(request)
            call = model.answers.get()

        # The test may have killed the host.
        with contextlib.suppress(ConnectionError):
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in model.dialect.events(call):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *arguments):
        pass
