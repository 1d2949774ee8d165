// The message box. A draft is kept, even across a reload, until the gateway has stored the message.

import { inSession, newId } from "./api.js";
import * as attachments from "./attachments.js";
import * as commands from "./commands.js";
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
  if (!draft.text.trim() && !attachments.chosen().length && !draft.replaces) return;
  commands.dismissReply();
  const command = commands.parse(draft.text);
  const url = await handOver(({ text, id: clientMessageId, replaces: replacesTurnId }) => {
    const ways = {
      send: (content, command) => withFiles((files) => submit({ content, command, clientMessageId, replacesTurnId }, files)),
      retry: (turn) => submit({ clientMessageId, replacesTurnId: turn }),
      steer: instruct,
    };
    return command ? command(ways) : ways.send(commands.unescaped(text));
  });
  if (url) location.assign(url);
}

export function steer() {
  // A command is never an instruction, whichever button sends it.
  return commands.parse(draft.text) ? send() : handOver(({ text }) => instruct(commands.unescaped(text)));
}

function instruct(content) {
  return withFiles((files) => {
    if (!content.trim() && !files.length) throw new Error(tr("Write the instruction first, then press Steer."));
    return inSession("steer", files.length ? attachments.form({ content }, files) : { content });
  });
}

async function withFiles(deliver) {
  const files = attachments.chosen();
  await deliver(files);
  attachments.remove(files);
}

/** Send a body to the chat route. A retry leaves out `content`, which the gateway has. */
export async function submit(body, files = []) {
  if (body.replacesTurnId) body.keepAttachments = true;
  const run = await inSession("chat?stream=true&sse=async", files.length ? attachments.form(body, files) : body);
  goToEnd();
  if (!page.session || page.before) {
    sessionStorage.removeItem(storageKey());
    Object.assign(page, { session: run.sessionId, before: "" });
    byId("changes").hidden = byId("manage").hidden = false;
    history.replaceState(null, "", `/?session=${run.sessionId}`);
    connect();
  }
}

export function edit(text, replaces) {
  setDraft({ text: commands.escaped(text), replaces, aside: draft.aside ?? draft.text });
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
  let result;
  sending = true;
  try {
    result = await deliver(sent);
  } finally {
    sending = false;
  }
  const typedSince = draft.text.startsWith(sent.text) ? draft.text.slice(sent.text.length) : draft.text;
  setDraft({ text: typedSince || (sent.aside ?? "") });
  return result;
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
