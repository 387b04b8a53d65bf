// Installed by replay. `replay install` rewrites this file, and `replay uninstall` removes it.
//
// Appends each event of a Pi or Oh My Pi session to a journal, and has the journal sealed into
// Parquet when the session ends. It only observes, and none of its failures reaches the agent.

import { spawn } from "node:child_process";
import { appendFileSync, mkdirSync, readFileSync, realpathSync, statSync, writeFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";

interface Settings {
  agent: string;
  python: string;
  home: string;
  /** Where a failure is noted: the first place that can be written. */
  failureNotes: string[];
  errorKinds: [kind: string, pattern: string][];
  /** How subagents are found in a result's details. */
  details: { agentKey: string; fileKey: string; maxDepth: number; plainTools: string[] };
  intentArguments: Record<string, string | null>;
}
// The agents' own objects. Their shapes change between versions, so every field may be missing.
type Loose = Record<string, any>;
interface Api {
  /** omp's own exports. */
  pi?: Loose;
  on(name: string, handler: (event: Loose, ctx: Loose) => void): void;
}

const SETTINGS: Settings = JSON.parse("{}");
const FORMAT = 2;
const MAX_TEXT = 65_536;
const AGENT_KEY = new RegExp(SETTINGS.details.agentKey, "i");
const FILE_KEY = new RegExp(SETTINGS.details.fileKey, "i");
const NAME = /^[\w./:@+-]{1,200}$/;
const STARTS = ["session_start", "session_switch", "session_branch"];
// Usage entries fire no event of their own, so they are looked for at these.
const PAUSES = ["agent_end", "agent_settled", "session_shutdown"];
const SHARED_EVENTS = [
  "session_start", "session_shutdown", "session_compact", "session_tree",
  "agent_start", "agent_end", "turn_start", "message_end",
  "tool_execution_start", "tool_execution_end",
];
// Each agent works differently once it has a handler for certain events: Pi for `turn_end`,
// omp for `session_before_*`.
const OWN_EVENTS: Record<string, string[]> = {
  pi: [
    "agent_settled", "session_info_changed", "model_select",
    "session_before_compact", "session_before_tree", "session_compact_failed",
  ],
  omp: [
    "session_switch", "session_branch", "turn_end",
    "auto_retry_start", "auto_retry_end", "auto_compaction_start", "auto_compaction_end",
  ],
};

export default function record(api: Api): Promise<void> | void {
  if (/^(0|false|no|off)$/i.test(process.env.REPLAY_RECORD?.trim() ?? "")) return;
  // omp also loads what was installed for Pi, when one folder serves both.
  const agent = "pi" in api && "logger" in api ? "omp" : SETTINGS.agent;
  const capture = /^(1|true|yes|on)$/i.test(process.env.FI_CAPTURE_CONTENT?.trim() ?? "");
  const summarize = new Summarizer(agent, capture);
  const journals = new Map<string, Journal>();
  let version: string | undefined = api.pi?.VERSION ?? packageVersion();

  function observe(type: string, event: Loose, ctx: Loose): void {
    const time = Date.now();
    const id: string = ctx.sessionManager.getSessionId();
    const starts = STARTS.includes(type);
    if (starts) {
      // omp reports no shutdown for the session that it switches away from.
      for (const [other, journal] of journals) if (other !== id && type !== "session_start") journal.end();
    }
    let journal = journals.get(id);
    if (!journal || (starts && journal.ended)) {
      journal = new Journal(time, { ...summarize.session(id, ctx), version });
      journal.unseen(usageEntries(ctx)); // those of earlier runs, or of a fork's parent
      journals.set(id, journal);
    }
    for (const entry of PAUSES.includes(type) ? journal.unseen(usageEntries(ctx)) : []) {
      journal.append("usage_entry", time, { entry: summarize.entry(entry) });
    }
    journal.append(type, time, summarize.event(type, event, ctx));
    if (type === "session_shutdown") journal.end();
  }

  for (const type of [...SHARED_EVENTS, ...(OWN_EVENTS[agent] ?? [])]) {
    api.on(type, (event, ctx) => {
      try {
        observe(type, event, ctx);
      } catch (error) {
        noteFailure("record an event", error);
      }
    });
  }
  // Only a compiled Pi needs this, and it waits for the promise before the session starts.
  if (!version) return exportedVersion().then((found) => void (version = found));
}

class Journal {
  ended = false;
  private readonly path: string;
  private readonly seenEntries = new Set<string>();
  private seq = 0;
  /** Goes before the next line, until a write has succeeded. */
  private owed: string;

  constructor(time: number, session: Loose) {
    const name = `${time}-${process.pid}-${Math.random().toString(36).slice(2, 10)}.journal`;
    this.path = join(SETTINGS.home, "recordings", name);
    this.owed = this.line("recording", time, session);
  }

  append(type: string, time: number, data: Loose): void {
    const text = this.owed + this.line(type, time, data);
    try {
      if (this.owed) mkdirSync(dirname(this.path), { recursive: true, mode: 0o700 });
      // By name each time: an event that comes after sealing starts the journal again.
      appendFileSync(this.path, text, { mode: 0o600 });
      this.owed = "";
    } catch (error) {
      this.owed ||= "\n"; // closes a half-written line
      throw error;
    }
  }

  /** From now on they count as seen. */
  unseen(entries: Loose[]): Loose[] {
    return entries.filter((entry) => !this.seenEntries.has(entry.id) && this.seenEntries.add(entry.id));
  }

  end(): void {
    if (this.ended) return;
    this.ended = true;
    spawn(SETTINGS.python, ["-P", "-m", "replay.recorder.sealing", this.path], {
      cwd: SETTINGS.home,
      env: { ...process.env, REPLAY_HOME: SETTINGS.home },
      detached: true,
      stdio: "ignore",
      windowsHide: true,
    })
      .on("error", (error) => noteFailure("start Python", error))
      .unref();
  }

  private line(type: string, time: number, data: Loose): string {
    return `${JSON.stringify({ type, seq: this.seq++, time, data })}\n`;
  }
}

/** Copies only the fields that it names, so whatever an agent adds later stays unrecorded. */
class Summarizer {
  private readonly agent: string;
  private readonly capture: boolean;
  private head?: { cwd: string; file: string | undefined };

  constructor(agent: string, capture: boolean) {
    this.agent = agent;
    this.capture = capture;
  }

  session(id: string, ctx: Loose): Loose {
    const manager = ctx.sessionManager;
    const header = manager.getHeader?.();
    return {
      format: FORMAT,
      agent: this.agent,
      content: this.capture,
      header: { id, cwd: ctx.cwd, ...pick(header, "timestamp cwd parentSession"), previousSessionFiles: header?.previousSessionFiles },
      sessionFile: manager.getSessionFile?.(),
      mode: ctx.mode,
      identity: pick(ctx.agent, "kind id name depth parentId"),
      text: this.content(manager.getSessionName?.()),
    };
  }

  event(type: string, event: Loose, ctx: Loose): Loose {
    const data = pick(event, "turnIndex aborted willContinue willRetry attempt delayMs success parentToolCallId") ?? {};
    if (/^[\w-]{1,32}$/.test(event.reason ?? "")) data.reason = event.reason;
    if (ctx.signal?.aborted) data.signalAborted = true;
    switch (type) {
      case "message_end":
        return { ...data, message: this.message(event.message), branch: this.branch(event.message, ctx) };
      case "tool_execution_start":
        return { ...data, call: this.call({ id: event.toolCallId, name: event.toolName, arguments: event.args }) };
      case "tool_execution_end": {
        const result = { ...pick(event, "isError durationMs"), content: event.result?.content };
        return { ...data, call: { id: event.toolCallId, name: toolName(event.toolName) }, message: this.message(result) };
      }
      case "session_compact":
      case "session_tree": {
        const entry = event.compactionEntry ?? event.summaryEntry;
        return { ...data, entry: entry && this.entry(entry) };
      }
      case "session_info_changed":
        return { ...data, text: this.content(event.name) };
    }
    const model = type === "model_select" ? event.model : STARTS.includes(type) ? ctx.model : undefined;
    return { ...data, provider: model?.provider, model: model?.id };
  }

  entry(entry: Loose): Loose {
    const { openaiRemoteCompaction: openai, anthropicCompaction: anthropic } = entry.preserveData ?? {};
    return {
      ...pick(entry, "type timestamp fromHook fromExtension"),
      ...names(entry, "kind purpose method provider model api stopReason"),
      usage: usage(entry.usage),
      preserveData: (openai ?? anthropic) && {
        openaiRemoteCompaction: openai && { ...pick(openai, "usedTokens"), usage: providerUsage(openai.usage) },
        anthropicCompaction: pick(anthropic, "usedTokens"),
      },
    };
  }

  /** Read anew for each step, as the agent may have changed it. */
  private branch(message: Loose, ctx: Loose): string | undefined {
    if (!["user", "assistant"].includes(message.role)) return undefined;
    try {
      if (this.head?.cwd !== ctx.cwd || !this.head?.file) this.head = { cwd: ctx.cwd, file: headFile(ctx.cwd) };
      // A reftable's HEAD always names `.invalid`.
      return this.head.file && /^ref: refs\/heads\/([^.\s]\S{0,199})\s*$/.exec(readFileSync(this.head.file, "utf8"))?.[1];
    } catch {
      return (this.head = undefined);
    }
  }

  private message(message: Loose): Loose {
    if (message.role && !["user", "assistant", "toolResult"].includes(message.role)) {
      return pick(message, "role timestamp")!;
    }
    const blocks: Loose[] = Array.isArray(message.content) ? message.content : [{ type: "text", text: message.content }];
    const text = blocks.filter((block) => block?.type === "text").map((block) => block.text).join("\n");
    const calls = blocks.filter((block) => block?.type === "toolCall").map((block) => this.call(block));
    const failed = message.stopReason === "error";
    return {
      ...pick(message, "role timestamp steering toolCallId isError api provider model stopReason"),
      toolName: toolName(message.toolName),
      ...pick(message, "responseId responseModel thinkingLevel durationMs duration completedAt ttft errorStatus"),
      stopDetails: names(message.stopDetails, "type"),
      usage: usage(message.usage),
      textBytes: Buffer.byteLength(text),
      content: this.content(text) ? [{ type: "text", text: this.content(text) }, ...calls] : calls,
      errorKind: failed ? errorKind(message) : undefined,
      errorMessage: failed ? this.content(message.errorMessage) : undefined,
      details: details(message),
    };
  }

  private call(block: Loose): Loose {
    const intent = SETTINGS.intentArguments[this.agent];
    const json = JSON.stringify(intent ? { ...block.arguments, [intent]: undefined } : block.arguments) ?? "";
    return {
      type: "toolCall",
      ...pick(block, "id"),
      name: toolName(block.name),
      argumentsBytes: Buffer.byteLength(json),
      text: this.content(json),
      intent: this.content(block.intent),
    };
  }

  private content(text: unknown): string | undefined {
    return this.capture && typeof text === "string" && text ? text.slice(0, MAX_TEXT) : undefined;
  }
}

/** Of the checkout that a folder is in. A worktree's `.git` is a file that names its own folder. */
function headFile(folder: string): string | undefined {
  const git = join(folder, ".git");
  const found = statSync(git, { throwIfNoEntry: false });
  if (!found) return dirname(folder) === folder ? undefined : headFile(dirname(folder));
  const own = found.isFile() ? readFileSync(git, "utf8").replace("gitdir:", "").trim() : git;
  return resolve(folder, own, "HEAD");
}

/** The named fields that are plain values. */
function pick(source: Loose | null | undefined, fields: string): Loose | undefined {
  if (!source) return undefined;
  const picked: Loose = {};
  for (const name of fields.split(" ")) if (typeof source[name] !== "object") picked[name] = source[name];
  return picked;
}

/** The named fields that look like names, and so hold no free text. */
function names(source: Loose | null | undefined, fields: string): Loose | undefined {
  const found = Object.entries(pick(source, fields) ?? {});
  return source ? Object.fromEntries(found.filter(([, value]) => typeof value === "string" && NAME.test(value))) : undefined;
}

/** A gateway may return a whole command line as the name. */
function toolName(name: unknown): string | undefined {
  return typeof name !== "string" ? undefined : !name || NAME.test(name) ? name : "invalid_tool_name";
}

function usage(source: Loose | undefined): Loose | undefined {
  if (!source) return undefined;
  const amounts = "input output cacheRead cacheWrite";
  return {
    ...pick(source, `${amounts} totalTokens reasoning reasoningTokens cacheWrite1h`),
    cttl: pick(source.cttl, "ephemeral1h"),
    orchestration: pick(source.orchestration, amounts),
    cost: typeof source.cost === "number" ? { total: source.cost } : pick(source.cost, `${amounts} total totalFromProvider`),
  };
}

function providerUsage(source: Loose | undefined): Loose | undefined {
  const openai = "inputTokens outputTokens cachedInputTokens input_tokens output_tokens";
  return pick(source, `${openai} promptTokenCount candidatesTokenCount totalTokenCount`);
}

function usageEntries(ctx: Loose): Loose[] {
  const entries: Loose[] = ctx.sessionManager.getEntries?.() ?? [];
  return entries.filter((entry) => entry.type === "usage" || entry.type === "model_usage");
}

/** What a tool's result says of subagents, or of a call of its own. */
function details({ toolName, details: stated, usage: summary }: Loose): Loose | undefined {
  if (!stated || (!summary && SETTINGS.details.plainTools.includes(toolName))) return undefined;
  if (toolName === "generate_image") return { ...names(stated, "provider model"), usage: providerUsage(stated.usage) };
  if (toolName !== "task" || summary) return subagents(stated, SETTINGS.details.maxDepth) ?? (summary && {});
  const tasks = [stated.results, stated.progress].flat().filter(Boolean);
  return { results: [...tasks.map((task) => pick(task, "id")), subagents(stated, SETTINGS.details.maxDepth) ?? {}] };
}

/** Only the nodes that lead to an agent or a whole reply. Keys may be content, so all become `results`. */
function subagents(node: Loose, depth: number): Loose | undefined {
  if (node.role === "assistant") {
    const facts = { ...names(node, "role api provider model stopReason responseId"), ...pick(node, "timestamp durationMs duration") };
    return node.usage && { ...facts, usage: usage(node.usage) };
  }
  const results: Loose[] = [];
  for (const value of depth ? Object.values(node) : []) {
    const found = value && typeof value === "object" && !ArrayBuffer.isView(value) && subagents(value, depth - 1);
    if (found) results.push(found);
  }
  const under = (key: RegExp) => Object.keys(node).filter((name) => key.test(name)).map((name) => node[name]);
  const files = under(FILE_KEY).flat().filter((path) => typeof path === "string" && path.endsWith(".jsonl"));
  if (!files.length && !under(AGENT_KEY).some(Boolean)) {
    return results.length || typeof node.runId === "string" ? { ...names(node, "runId"), results } : undefined;
  }
  return { agent: true, ...names(node, "agent agentId sessionId runId model"), sessionFiles: files, usage: usage(node.usage), results };
}

function errorKind(message: Loose): string {
  const text = `${message.errorStatus || ""} ${message.errorMessage ?? ""}`.trim().slice(0, 2000);
  return SETTINGS.errorKinds.find(([, pattern]) => new RegExp(pattern, "i").test(text))?.[0] ?? "other";
}

/** Pi does not tell an extension its version, but the package that was started does. */
function packageVersion(): string | undefined {
  let folder = "";
  for (let level = 0; level < 3; level++) {
    try {
      folder = dirname(folder || realpathSync(process.argv[1] ?? ""));
      const found = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
      if (found.name.endsWith("/pi-coding-agent")) return found.version;
    } catch {
      // not at this level
    }
  }
  return undefined;
}

async function exportedVersion(): Promise<string | undefined> {
  for (const scope of ["@earendil-works", "@mariozechner"]) {
    try {
      return (await import(`${scope}/pi-coding-agent`)).VERSION;
    } catch {
      // not under this name
    }
  }
  return undefined;
}

const noted = new Set<string>();

/** For `replay status`. Only the error's code is kept, since its text may quote the session. */
function noteFailure(action: string, error: unknown): void {
  if (noted.has(action)) return;
  noted.add(action);
  const cause = (error as Loose)?.code ?? (error as Loose)?.name;
  const note = JSON.stringify({ time: Date.now(), problem: `could not ${action} (${cause})` });
  for (const [index, path] of SETTINGS.failureNotes.entries()) {
    try {
      // Later places are shared with other users, so nothing there is written through.
      return writeFileSync(path, note, { mode: 0o600, flag: index ? "wx" : "w" });
    } catch {
      // try the next place
    }
  }
}
