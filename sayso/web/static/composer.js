// The message box. A draft is kept, even across a reload, until the gateway has stored the message.

import { call, inSession, newId } from "./api.js";
import * as attachments from "./attachments.js";
import { connect } from "./connection.js";
import { byId, keepFocus, tr } from "./dom.js";
import { goToEnd } from "./transcript.js";

const page = document.body.dataset;
const box = byId("message");
const touch = matchMedia("(pointer: coarse)").matches;
const storageKey = () => `draft:${page.session}`;

// `id` changes only when the text or files do, so sending again after a failure cannot duplicate the message.
let draft = JSON.parse(sessionStorage.getItem(storageKey())) ?? { text: "", id: newId() };
let sending = false;

// On a slow connection, the person may have started typing before this script loaded.
if (box.value && box.value !== draft.text) setDraft({ ...draft, text: draft.text + box.value });
showDraft();
if (!touch) box.focus();
box.addEventListener("input", () => setDraft({ ...draft, text: box.value }));
attachments.onChange(() => setDraft(draft));
box.addEventListener("keydown", (event) => {
  if (event.key === "Escape") cancelEdit();
  // A phone has no Shift+Enter, so on a touch screen Enter starts a new line.
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !touch) {
    event.preventDefault();
    box.form.requestSubmit();
  }
});

export async function send() {
  const files = attachments.chosen();
  if (!draft.text.trim() && !files.length && !draft.replaces) return;
  const connections = draft.text.trim().match(/^\/connections(?:\s+([^]*))?$/);
  if (connections) return showConnections(connections[1]);
  await handOver(async ({ text, id, replaces }) => {
    await submit(text, id, replaces, files);
    attachments.remove(files);
  });
}

/** Handle `/connections`, whose answer is a page, so that it stays out of the conversation. */
async function showConnections(words) {
  const [, service] = words?.match(/^end\s+([\w-]+)$/) ?? [];
  if (words && !service) throw new Error(tr("Use /connections or /connections end NAME."));
  await handOver(() => service && call("DELETE", `/api/v1/connections/${service}`));
  location.assign("/console/account");
}

export function steer() {
  const files = attachments.chosen();
  if (!draft.text.trim() && !files.length) throw new Error(tr("Write the instruction first, then press Steer."));
  return handOver(async ({ text: content }) => {
    await inSession("steer", files.length ? attachments.form({ content }, files) : { content });
    attachments.remove(files);
  });
}

export async function submit(content, clientMessageId, replacesTurnId, files = []) {
  const [, command, rest] = content.trim().match(/^\/(plan|compact|diff|undo|apply)(?:\s+([^]*))?$/) ?? [];
  if (command === "plan" && !rest) throw new Error(tr("Say what to plan: /plan GOAL."));
  if (command === "plan" || command === "compact") content = rest ?? "Summarise our conversation.";
  const body = { content, command, clientMessageId, replacesTurnId };
  if (replacesTurnId) body.keepAttachments = true;
  const run = await inSession("chat?stream=true&sse=async", files.length ? attachments.form(body, files) : body);
  goToEnd();
  if (!page.session || page.before) {
    sessionStorage.removeItem(storageKey());
    Object.assign(page, { session: run.sessionId, before: "" });
    byId("changes").hidden = false;
    history.replaceState(null, "", `/?session=${run.sessionId}`);
    connect();
  }
}

export function edit(text, replaces) {
  setDraft({ text, replaces, aside: draft.aside ?? draft.text });
  box.focus();
}

export function cancelEdit() {
  if (draft.replaces) setDraft({ text: draft.aside });
}

export function setBusy(busy) {
  keepFocus(touch ? box.form : box, () => (byId("running").hidden = !busy));
  byId("send").textContent = busy ? tr("Queue") : tr("Send");
}

async function handOver(deliver) {
  if (sending) return;
  const sent = draft;
  sending = true;
  try {
    await deliver(sent);
  } finally {
    sending = false;
  }
  const typedSince = draft.text.startsWith(sent.text) ? draft.text.slice(sent.text.length) : draft.text;
  setDraft({ text: typedSince || (sent.aside ?? "") });
}

function setDraft(values) {
  draft = { ...values, id: newId() };
  showDraft();
  sessionStorage.setItem(storageKey(), JSON.stringify(draft));
}

function showDraft() {
  if (box.value !== draft.text) box.value = draft.text;
  keepFocus(box, () => (byId("editing").hidden = !draft.replaces));
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
