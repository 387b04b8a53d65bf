// Plays captured events to an installed recorder, as the agent did: feed.mjs RECORDER COPIES < events
import { readFileSync } from "node:fs";

const { default: record } = await import(process.argv[2]);
const loaded = new Map();

for (const line of readFileSync(0, "utf8").split("\n").filter(Boolean)) {
  const seen = JSON.parse(line);
  const event = seen.payload ?? seen.event;
  const facts = { ...seen.ctx, ...seen };
  // Each process loads the extension anew, and so does each subagent.
  const owner = `${seen.pid} ${seen.agent?.id}`;
  if (!loaded.has(owner)) {
    const handlers = [];
    for (let copy = 0; copy < Number(process.argv[3]); copy++) {
      record({ on: (name, handler) => handlers.push([name, handler]) });
    }
    loaded.set(owner, handlers);
  }
  const ctx = {
    cwd: facts.cwd,
    mode: facts.mode,
    agent: facts.agent,
    signal: { aborted: facts.signalAborted },
    sessionManager: {
      getSessionId: () => facts.sessionId,
      getSessionFile: () => facts.sessionFile,
      getHeader: () => facts.header,
    },
  };
  Date.now = () => seen.t ?? seen.ts;
  for (const [name, handler] of loaded.get(owner)) {
    if (name === event.type && handler(event, ctx) !== undefined) throw new Error("a handler returned");
  }
}
