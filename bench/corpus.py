"""Write a seeded corpus of invented sessions, with exact totals in truth.json."""

import argparse
import base64
import json
import math
import random
import shutil
import uuid
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

Json = dict[str, Any]
#: `pi` is what ccusage reads. `mixed` adds omp, forks and journals. The rest are odd shapes.
SHAPES = ("pi", "mixed", "one-session", "long-line", "tiny-files", "forks")
FORKS = 500
DAY_MS = 86_400_000
END_MS = int(datetime(2026, 12, 21, tzinfo=UTC).timestamp()) * 1000  # exclusive
TOKENS = ("input", "output", "cacheRead", "cacheWrite")
# provider, api, model, nano-dollars per token in TOKENS order (invented prices)
MODELS = [
    ("anthropic", "anthropic-messages", "claude-sonnet-4-5", (3000, 15000, 300, 3750)),
    ("anthropic", "anthropic-messages", "claude-opus-4-5", (5000, 25000, 500, 6250)),
    ("openai", "openai-responses", "gpt-5.1-codex", (1250, 10000, 125, 0)),
    ("google", "google-generative-ai", "gemini-2.5-pro", (1250, 10000, 310, 0)),
]
WORDS = """harbor lantern queue parse render ticket buffer cursor ledger meadow orbit
socket widget the and return const await if value index config retry window""".split()  # noqa: SIM905
UNUSUAL = ["café", "→ ✓", "日本語", "🙂", "│ ├──", "\x1b[31m", "C:\\tmp", "\u2028"]
encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def iso(ms: int) -> str:
    return f"{datetime.fromtimestamp(ms // 1000, UTC):%Y-%m-%dT%H:%M:%S}.{ms % 1000:03}Z"


class Generator:
    """Builds one session at a time and counts everything it writes."""

    def __init__(self, seed: int, shape: str = "pi") -> None:
        self.shape, self.is_omp = shape, False
        self.rng = random.Random(seed)
        self.truth: Counter[str] = Counter()
        self.lines: list[str] = []
        self.parent: str | None = None
        self.now = 0
        # Slicing ready-made pools is far faster than composing every string.
        self.plain, self.unusual = self.pool(WORDS), self.pool(WORDS * 12 + UNUSUAL)

    def totals(self) -> Json:
        return {**self.truth, "cost": self.truth["cost_nano_usd"] / 1e9}

    def pool(self, words: list[str]) -> str:
        """Code-like text, in which about 7% of the characters need a JSON escape."""
        shapes = ['\t{} {}("{}", {});', "\t\t{}.{} = {}[{}];", "// {} {} {} {} and so on"]
        pick = self.rng.choice
        return "\n".join(pick(shapes).format(*self.rng.choices(words, k=4)) for _ in range(40_000))

    def size(self, median: float, sigma: float, cap: int) -> int:
        return min(cap, 1 + int(self.rng.lognormvariate(math.log(median), sigma)))

    def text(self, median: int, sigma: float = 1.0) -> str:
        length = self.size(median, sigma, 51_200)  # Pi cuts tool output at 50 KiB
        pool = self.unusual if self.rng.random() < 0.08 else self.plain
        start = self.rng.randrange(len(pool) - length)
        return pool[start : start + length]

    def blob(self, size: int) -> str:
        return base64.b64encode(self.rng.randbytes(size)).decode()

    def entry(self, kind: str, **fields: Any) -> None:
        entry_id = f"{self.rng.getrandbits(32):08x}"
        head = {"type": kind, "id": entry_id, "parentId": self.parent, "timestamp": iso(self.now)}
        self.lines.append(encode(head | fields))
        self.parent = entry_id

    def message(self, takes_ms: int, **fields: Any) -> None:
        """A model message is stamped with its start; its entry with its end."""
        start, self.now = self.now, self.now + takes_ms
        stamp = start if fields["role"] == "assistant" else self.now
        if self.is_omp and fields["role"] == "assistant":
            fields |= {"duration": takes_ms, "ttft": takes_ms / 3, "completedAt": self.now}
        self.entry("message", message=fields | {"timestamp": stamp})

    def tool_call(self) -> Json:
        name = self.rng.choices(["bash", "edit", "read", "write", "todo"], [45, 31, 19, 2, 3])[0]
        args: Json = {"path": "src/{}/{}.ts".format(*self.rng.choices(WORDS, k=2))}
        if name == "bash":
            args = {"command": self.text(80), "timeout": self.rng.choice([30, 2.5, "60", None])}
        elif name == "edit":
            args |= {"oldText": self.text(260, 1.1), "newText": self.text(340, 1.1)}
        elif name == "write":
            args |= {"content": self.text(4500)}
        elif name == "todo":  # extension tools take any shape, and reuse key names
            args = self.rng.choice(
                [{}, {"path": ["a", 1]}, {"items": [{"content": self.text(40)}]}]
            )
        call_id = f"toolu_{self.rng.getrandbits(96):024x}"
        return {"type": "toolCall", "id": call_id, "name": name, "arguments": args}

    def tool_result(self, call: Json) -> None:
        name, failed = call["name"], self.rng.random() < 0.04
        median = 120 if failed else {"read": 1900, "bash": 330}.get(name, 70)
        text = self.text(median, 1.4 if median > 300 else 0.3)
        content: list[Json] = [{"type": "text", "text": text}]
        if name == "read" and self.rng.random() < 0.002:
            content.append({"type": "image", "data": self.blob(120_000), "mimeType": "image/png"})
        extra: Json = {"details": {"diff": self.text(900, 0.7)}} if name == "edit" else {}
        if len(text) == 51_200:
            extra = {"details": {"truncation": {"content": text, "truncated": True}}}
        self.message(self.size(150, 2, 120_000), role="toolResult", toolCallId=call["id"],
                     toolName=name, content=content, **extra, isError=failed)  # fmt: skip
        self.truth.update(tool_calls=1, tool_errors=int(failed), result_bytes=len(text.encode()))
        self.truth["argument_bytes"] += len(encode(call["arguments"]).encode())

    def turn(self, model_index: int) -> str:
        """Write one model call and its tool results; return the stop reason."""
        provider, api, model, prices = MODELS[model_index]
        stop = self.rng.choices(["toolUse", "stop", "aborted", "error"], [855, 100, 40, 5])[0]
        content: list[Json] = []
        if self.rng.random() < 0.1:
            content.append({"type": "thinking", "thinking": self.text(500, 1.2),
                            "thinkingSignature": self.blob(450)})  # fmt: skip
        if stop == "stop" or self.rng.random() < 0.45:
            content.append({"type": "text", "text": self.text(130, 1.1)})
        width = self.rng.choices([1, 2, 4], [95, 4, 1])[0] if stop == "toolUse" else 0
        calls = [self.tool_call() for _ in range(width)]
        counts = [self.size(m, 0.9, 190_000) * (stop != "error") for m in (8, 200, 50_000, 700)]
        nanos = [count * price for count, price in zip(counts, prices, strict=True)]
        tokens = dict(zip(TOKENS, counts, strict=True))
        cost = {k: n / 1e9 for k, n in zip((*TOKENS, "total"), (*nanos, sum(nanos)), strict=True)}
        why = {"aborted": "Request was aborted", "error": '529 {"type":"overloaded"}'}.get(stop)
        self.message(self.size(4000, 0.8, 120_000), role="assistant", content=content + calls,
                     api=api, provider=provider, model=model,
                     usage=tokens | {"totalTokens": sum(counts), "cost": cost},
                     stopReason=stop, **({"errorMessage": why} if why else {}))  # fmt: skip
        self.truth.update(tokens, model_calls=1, cost_nano_usd=sum(nanos))
        self.truth.update(provider_errors=int(stop == "error"), aborts=int(stop == "aborted"))
        for call in calls:
            self.tool_result(call)
        return stop

    def session(self, root: Path, size: float = 0) -> None:
        """With a `size`, the session goes on until it has that many bytes."""
        start = self.now = END_MS - self.rng.randrange(DAY_MS // 2, 180 * DAY_MS)
        cwd = f"/home/dev/src/{WORDS[self.size(3, 0.8, 12) - 1]}"
        header = self.header(start, cwd)
        self.is_omp = self.shape == "mixed" and self.rng.random() < 0.3
        title = [encode({"type": "title", "v": 1, "title": ""})] * self.is_omp
        self.lines, self.parent = [*title, encode(header)], None
        if self.shape in ("tiny-files", "forks"):
            self.short_prompt()
        else:
            self.prompts()
        written = counted = 0
        while (written := written + sum(map(len, self.lines[counted:]))) < size:
            counted = len(self.lines)
            self.short_prompt() if self.shape == "forks" else self.prompts(deadline=math.inf)
        if self.shape == "long-line" and not self.truth["sessions"]:
            self.message(1000, role="user", content=self.plain[:1000] * 50_000)
            self.truth["prompts"] += 1
        self.save(root, header)
        if self.shape == "mixed" and self.rng.random() < 0.1:
            self.journal(root, header)
        if self.shape == "mixed" and self.rng.random() < 0.1:
            fork = self.fork(header)
            self.prompts(deadline=math.inf)
            self.save(root, fork)
        for _ in range(FORKS * (self.shape == "forks")):  # each of the one before
            header = self.fork(header)
            self.short_prompt()
            self.save(root, header)

    def fork(self, parent: Json) -> Json:
        """Puts a new header on the lines so far, and returns it."""
        self.now += 1000
        header = self.header(self.now, parent["cwd"]) | {"parentSession": parent["id"]}
        self.lines[self.is_omp] = encode(header)
        return header

    def short_prompt(self) -> None:
        self.message(1000, role="user", content="Hello")
        self.truth["prompts"] += 1
        self.turn(0)

    def header(self, start: int, cwd: str) -> Json:
        session_id = str(uuid.UUID(int=self.rng.getrandbits(128), version=4))
        return {
            "type": "session",
            "version": 3,
            "id": session_id,
            "timestamp": iso(start),
            "cwd": cwd,
        }

    def journal(self, root: Path, header: Json) -> None:
        """The session's messages once more, as a recorder that captures content leaves them."""
        agent = "omp" if self.is_omp else "pi"
        events = [
            ("recording", header["timestamp"], {"format": 1, "agent": agent, "header": header})
        ]
        for entry in map(json.loads, self.lines):
            if "message" in entry:
                events.append(("message_end", entry["timestamp"], {"message": entry["message"]}))
        lines = [
            encode({"type": kind, "seq": seq, "time": round(time * 1000), "data": data})
            for seq, (kind, stamp, data) in enumerate(events)
            for time in [datetime.fromisoformat(stamp).timestamp()]
        ]
        self.write(root / "recordings" / f"{header['id']}.journal", lines)

    def prompts(self, deadline: float = END_MS - DAY_MS // 8) -> None:
        model = 0
        for prompt in range(self.size(5, 1.3, 600)):  # heavy tail of long sessions
            if self.now > deadline:
                break
            if prompt == 0 or self.rng.random() < 0.03:
                model = self.rng.choices(range(len(MODELS)), [4, 3, 2, 1])[0]
                provider, _, name, _ = MODELS[model]
                choice = {"provider": provider, "modelId": name}
                self.entry(
                    "model_change", **{"model": f"{provider}/{name}"} if self.is_omp else choice
                )
                self.entry("thinking_level_change", thinkingLevel="high")
            if prompt % 40 == 39:
                self.entry("compaction", summary=self.text(4000, 0.2),
                           firstKeptEntryId=self.parent, tokensBefore=170_000)  # fmt: skip
            text = self.text(110)
            content = text if self.rng.random() < 0.2 else [{"type": "text", "text": text}]
            self.message(self.size(40_000, 1, 900_000), role="user", content=content)
            self.truth["prompts"] += 1
            while self.turn(model) == "toolUse":
                pass

    def save(self, root: Path, header: Json) -> None:
        folder = f"--{header['cwd'][1:].replace('/', '-')}--"
        stamp = header["timestamp"].replace(":", "-").replace(".", "-")
        self.write(root / folder / f"{stamp}_{header['id']}.jsonl", self.lines)
        self.truth["sessions"] += 1

    def write(self, file: Path, lines: list[str]) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        size = file.write_bytes(("\n".join(lines) + "\n").encode())
        self.truth.update(lines=len(lines), bytes=size)


def make(out: Path, mb: float, seed: int, shape: str = "pi") -> Json:
    """Returns the truth. A corpus that is already there is kept."""
    if not (out / "truth.json").exists():
        shutil.rmtree(out / "sessions", ignore_errors=True)
        generator = Generator(seed, shape)
        share = {"one-session": 1, "forks": 1 / FORKS}.get(shape, 0)
        while generator.truth["bytes"] < mb * 1e6:
            generator.session(out / "sessions", mb * 1e6 * share)
        (out / "truth.json").write_text(
            json.dumps(generator.totals(), indent=2, sort_keys=True) + "\n"
        )
    return json.loads((out / "truth.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="folder for sessions/ and truth.json")
    parser.add_argument("--mb", type=float, default=100, help="size in 10^6 bytes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shape", choices=SHAPES, default="pi")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists already")
    make(args.out, args.mb, args.seed, args.shape)


if __name__ == "__main__":
    main()
