"""A scripted model behind OpenAI's chat API. The words in a prompt pick the script."""

import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PRICES = {"input": 3, "output": 15, "cacheRead": 0.3, "cacheWrite": 3.75}


class Model(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        #: The tokens and model of each answered request with tools. omp records no others.
        self.bill = []
        self.cost = 0
        self.numbers, self.failed = itertools.count(1), False
        self.stalling, self.released = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()


def script(request):
    """Text, or tool calls."""
    if not request.get("tools"):
        return "high"
    messages = [m for m in request["messages"] if m["role"] in ("user", "tool")]
    last, tools = json.dumps(messages[-1]), {tool["function"]["name"] for tool in request["tools"]}
    if "yield" in tools:
        done = [("yield", {"data": {"finding": "The readme is fine."}})]
        return done if messages[-1]["role"] == "tool" else [("read", {"path": "README.md"})]
    if request["model"] == "acme-small":
        answered = messages[-1]["role"] == "tool"
        return "The readme is fine." if answered else [("read", {"path": "README.md"})]
    if messages[-1]["role"] == "user" and "Call " in last[:60]:
        return [tuple(json.loads(_text_of(messages[-1]).removeprefix("Call ")))]
    called = [c["function"] for m in request["messages"] for c in m.get("tool_calls") or []]
    if messages[-1]["role"] == "tool" and '"async":true' in called[-1]["arguments"]:
        return [("bg_wait", {})]
    if messages[-1]["role"] == "tool":
        return "It is a small web shop."
    if "in parallel" in last:
        pause = 20 if "slowly" in last else 0.2
        return [("bash", {"command": f"sleep {pause}; ls"}), ("read", {"path": "README.md"})]
    if "Delegate" in last:
        tasks = [
            {"name": name, "agent": "task", "task": "Read the readme"} for name in ("One", "Two")
        ]
        return [("task", {"context": "A shop", "tasks": tasks})]
    return "Done."


def _text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else content[0]["text"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        model, request = (
            self.server,
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
        )
        last = json.dumps(request["messages"][-1])
        if "Fail once" in last and not model.failed:
            model.failed = True
            return self.send_error(503, "overloaded")
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(OSError):
            self.chunk({"role": "assistant", "content": ""})
            if "Stall" in last:
                model.stalling.set()
                model.released.wait(60)
            else:
                self.answer(script(request), next(model.numbers), request)
        return None

    def answer(self, reply, number, request):
        if isinstance(reply, str):
            self.chunk({"content": reply})
        for index, (name, arguments) in enumerate([] if isinstance(reply, str) else reply):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"index": index, "id": f"call_{number}_{index}", "type": "function"}
            self.chunk({"tool_calls": [call | {"function": function}]})
        self.chunk({}, "stop" if isinstance(reply, str) else "tool_calls")
        usage = {"prompt_tokens": 1000 + 37 * number, "completion_tokens": 20 + number}
        tokens = {"input": usage["prompt_tokens"] - 512, "cacheRead": 512, "output": 20 + number}
        if request.get("tools"):
            self.server.bill.append((sum(usage.values()), request["model"]))
            self.server.cost += sum(PRICES[kind] * count for kind, count in tokens.items()) / 1e6
        self.send(
            {"choices": [], "usage": usage | {"prompt_tokens_details": {"cached_tokens": 512}}}
        )
        self.wfile.write(b"data: [DONE]\n\n")

    def chunk(self, delta, finish=None):
        self.send({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    def send(self, fields):
        self.wfile.write(f"data: {json.dumps({'id': 'chat', **fields})}\n\n".encode())
