// A chat page on another origin, with history, streaming, approvals and reconnecting.
//
// Add `allowed_origins = ["http://127.0.0.1:8000"]` to [server] in the settings, and then run
//
//     python -m http.server 8000 --bind 127.0.0.1 --directory examples/front-end
//
// Open http://127.0.0.1:8000, and enter a token. docs/front-ends.md explains each step.

const SESSIONS = "/v1/chatbot/1/sessions";
const RETRY_MS = 1000;
// After these events, the history or the open requests have changed.
const CHANGES = ["run_started", "tool_call_start", "tool_call_end", "approval_resolved", "paused", "complete", "error", "cancel"];

const byId = (id) => document.getElementById(id);
let settings; // The token is kept only in memory.
let sessionId;
let source;
let messageId = newId();
let refreshes = 0;

onSubmit("settings", async (values) => {
  settings = values;
  const [session] = await api("GET", `${SESSIONS}?${new URLSearchParams({ conversationId: settings.conversation })}`);
  byId("settings").hidden = true;
  byId("chat").hidden = false;
  if (session) await open(session.sessionId, session.lastEventId);
});

onSubmit("composer", async ({ content }) => {
  // If the response is lost, sending again with the same id does not start a second run.
  const body = { content, conversationId: settings.conversation, clientMessageId: messageId };
  const run = await api("POST", `${SESSIONS}/new/chat?stream=true&sse=async`, body);
  byId("composer").reset();
  // The name leads to a new session once the old one has been deleted, or takes no more messages.
  await (run.sessionId === sessionId ? refresh() : open(run.sessionId, 0));
});
byId("composer").addEventListener("input", () => (messageId = newId()));

async function open(id, lastEventId) {
  sessionId = id;
  source?.close();
  watch(id, lastEventId);
  await refresh();
}

/** Follow the session's events. A ticket lasts a minute, so each connection gets a new one. */
async function watch(id, lastEventId) {
  if (id !== sessionId) return;
  const reconnect = () => {
    byId("status").textContent = "Reconnecting…";
    setTimeout(() => watch(id, lastEventId), RETRY_MS);
  };
  let ticket;
  try {
    await api("GET", `${SESSIONS}/${id}`); // An EventSource would not say why it is refused.
    ticket = await api("POST", "/api/v1/stream-tickets", { path: `${SESSIONS}/${id}/sse/connect` });
  } catch (error) {
    if (!error.code || error.code >= 500) return reconnect();
    byId("status").textContent = "Disconnected";
    return report(error);
  }
  if (id !== sessionId) return;
  source = new EventSource(new URL(`${ticket.url}&lastEventId=${lastEventId}`, settings.gateway));
  const on = (type, handle) =>
    source.addEventListener(type, (event) => {
      if (!event.data) return; // A broken connection is an "error" event too, but has no data.
      lastEventId = event.lastEventId || lastEventId;
      handle(JSON.parse(event.data));
    });
  on("content_delta", ({ delta }) => byId("draft").append(delta));
  on("snapshot", ({ content }) => (byId("draft").textContent = content));
  for (const type of CHANGES) {
    on(type, () => {
      byId("draft").textContent = "";
      refresh().catch(report);
    });
  }
  source.onopen = () => (byId("status").textContent = "Connected");
  source.onerror = (event) => {
    if (event.data) return;
    source.close();
    reconnect();
  };
}

/** Show the stored history, the messages that still wait their turn, and the open requests. */
async function refresh() {
  const own = ++refreshes;
  const { unfinishedRuns } = await api("GET", `${SESSIONS}/${sessionId}`);
  const messages = await api("GET", `${SESSIONS}/${sessionId}/messages`);
  const pending = await api("GET", "/api/v1/approvals?status=pending");
  if (own !== refreshes) return;
  const waiting = unfinishedRuns
    .filter((run) => !messages.some((message) => message.runId === run.runId))
    .map((run) => ({ role: "user", content: run.message, attachments: run.attachments }));
  byId("history").replaceChildren(...[...messages, ...waiting].map(showMessage));
  byId("requests").replaceChildren(...pending.filter((request) => request.sessionId === sessionId).map(showRequest));
}

function showMessage({ role, content, tool, attachments }) {
  const line = element("p", tool ? `${tool}: ${content.slice(0, 200)}` : content, role);
  for (const file of attachments) if (file.url) line.append(button(file.name, () => download(file)));
  return line;
}

function showRequest({ approvalId, kind, tool, arguments: given, reason, diff }) {
  if (kind === "question") return element("p", `The agent asks: ${given.question}`); // The next message answers it.
  // Always show the whole call, because that is exactly what an approval lets run.
  const card = element("section", "", "card");
  card.append(element("h2", tool ?? kind), element("pre", visible(JSON.stringify(given ?? {}, null, 2))));
  card.append(element("pre", visible(diff ?? "")), element("p", reason));
  for (const label of ["Approve", "Deny"]) {
    card.append(button(label, () => api("POST", `/api/v1/approvals/${approvalId}/${label.toLowerCase()}`, {})));
  }
  return card;
}

/** Spell out invisible characters, which could make a command look like another. */
function visible(text) {
  return text.replace(/\p{Cf}/gu, (hidden) => `⟨U+${hidden.codePointAt(0).toString(16).toUpperCase()}⟩`);
}

/** A link cannot send the token, so fetch the file and save it from memory. */
async function download({ name, url }) {
  const response = await request("GET", url);
  if (!response.ok) throw new Error((await response.json()).msg);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
}

async function api(method, path, body) {
  const { code, msg, data } = await (await request(method, path, body)).json();
  if (code !== 200) throw Object.assign(new Error(msg), { code });
  return data;
}

function request(method, path, body) {
  const headers = { Authorization: `Bearer ${settings.token}`, "Content-Type": "application/json" };
  return fetch(new URL(path, settings.gateway), { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error(`Sayso could not be reached. Is it running, with ${location.origin} in allowed_origins?`);
  });
}

/** Text from people and from the model goes into the page as text, and never as HTML. */
function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function button(label, action) {
  return Object.assign(element("button", label), { onclick: () => action().catch(report) });
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    byId("problem").textContent = "";
    action(Object.fromEntries(new FormData(event.target))).catch(report);
  });
}

function report(error) {
  byId("problem").textContent = error.message;
}

function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
