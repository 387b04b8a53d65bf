// Prints what the recorder costs an agent, in milliseconds: recorder.mjs RECORDER
const { default: record } = await import(process.argv[2]);

const text = "a line of tool output\n".repeat(100);
const call = { type: "toolCall", id: "call_1", name: "bash", arguments: { command: "ls" } };
const result = { toolCallId: call.id, toolName: call.name, content: [{ type: "text", text }] };
const usage = { input: 9, output: 200, cacheRead: 50_000, cost: { total: 0.02 } };
const turn = [
  { type: "turn_start" },
  { type: "message_end", message: { role: "assistant", content: [call], usage, stopReason: "toolUse" } },
  { type: "tool_execution_start", ...result, args: call.arguments },
  { type: "tool_execution_end", ...result, result },
  { type: "message_end", message: { role: "toolResult", ...result } },
];
const handlers = new Map();
record({ on: (name, handler) => handlers.set(name, handler) });
const ctx = { cwd: "/home/dev/shop", sessionManager: { getSessionId: () => "bench" } };

function timed(event) {
  const began = performance.now();
  handlers.get(event.type)(event, ctx);
  return performance.now() - began;
}

const times = Array.from({ length: 2000 }, (_, index) => timed(turn[index % turn.length])).sort((a, b) => a - b);
console.log(JSON.stringify({ median: times[1000], p99: times[1980], exit: timed({ type: "session_shutdown" }) }));
