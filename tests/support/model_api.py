"""A model's API that plays a script: Anthropic's `/v1/messages` and OpenAI's `/v1/responses`.

with Model([("Bash", {"command": "ls"})]) as model:
    ...  # An agent is told to call each tool in turn, and then that all is done.
    model.results  # what it said that each call gave
"""

import json

from support.web import Server

DONE = "The script is over."


class Model(Server):
    def __init__(self, calls=(), *where, **options):
        self.calls, self.results, self.bodies = list(calls), [], []
        super().__init__(*where, default=_nothing, **options)
        self.routes["/v1/messages"] = self._messages
        self.routes["/v1/responses"] = self.routes["/backend-api/codex/responses"] = self._responses

    def _asked(self, handler):
        self.bodies.append(b"".join(handler.pieces()).decode())
        return json.loads(self.bodies[-1])

    def _next(self, results):
        self.results = [each if isinstance(each, str) else json.dumps(each) for each in results]
        return self.calls[len(results)] if len(results) < len(self.calls) else None

    def _messages(self, handler):
        asked = self._asked(handler)
        parts = [p for m in asked["messages"] for p in m["content"] if isinstance(p, dict)]
        results = [part["content"] for part in parts if part["type"] == "tool_result"]
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": DONE}
        if call := asked.get("tools") and self._next(results):
            block = {
                "type": "tool_use",
                "id": f"toolu_{len(results)}",
                "name": call[0],
                "input": {},
            }
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call[1])}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{len(self.bodies)}", "type": "message", "role": "assistant"}
        message |= {"model": asked["model"], "content": [], "usage": usage}
        end = {"stop_reason": "tool_use" if call else "end_turn"}
        _send(
            handler,
            ("message_start", {"message": message}),
            ("content_block_start", {"index": 0, "content_block": block}),
            ("content_block_delta", {"index": 0, "delta": delta}),
            ("content_block_stop", {"index": 0}),
            ("message_delta", {"delta": end, "usage": usage}),
            ("message_stop", {}),
        )

    def _responses(self, handler):
        if handler.command == "GET":  # It tries a WebSocket first.
            return handler.reply(status=426)
        items = self._asked(handler)["input"]
        results = [item["output"] for item in items if item.get("type", "").endswith("_output")]
        item = {"type": "message", "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": DONE}]
        if call := self._next(results):
            item = {"type": "function_call", "call_id": f"call_{len(results)}", "name": call[0]}
            item["arguments"] = json.dumps(call[1])
        response = {"id": f"resp_{len(self.bodies)}"}
        return _send(
            handler,
            ("response.created", {"response": response}),
            ("response.output_item.done", {"item": item}),
            ("response.completed", {"response": response}),
        )


def _nothing(handler):
    b"".join(handler.pieces())
    handler.reply("{}", 404)


def _send(handler, *events):
    pieces = (f"event: {k}\ndata: {json.dumps({'type': k, **v})}\n\n".encode() for k, v in events)
    handler.stream(pieces, {"Content-Type": "text/event-stream"})
