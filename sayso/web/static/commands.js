// The chat commands in the message box. Each one works here, or is refused. None reaches the model as text.

import { call, inSession, sessionPath } from "./api.js";
import { byId, tr } from "./dom.js";

const page = document.body.dataset;
const SHAPE = /^([/!！])([a-z]+)(?:\s+([^]*))?$/i;
const SHORT_ID = /^([0-9a-f]{8,})(?:[\s,:，：]+([^]*))?$/i;

// These are answered by a page.
const PAGES = {
  agent: "/console/agents",
  connections: "/console/account",
  grants: "/console/grants",
  memory: "/console/memory",
  people: "/console/people",
  request: "/console/approvals",
  schedules: "/console/schedules",
  tools: "/console/tools",
  usage: "/console/usage",
};
const ONLY_IN_APPS = ["link", "model", "why", "workspace"];

// Each gets the words after its name, and the message box's ways of sending. It may return a URL to go to.
const COMMANDS = {
  help,
  start: help,
  status,
  whoami: () => reply(page.viewer),
  new: (words) => withoutWords(words, () => `/?agent=${page.agent}`),
  stop: () => control("cancel"),
  pause: () => control("pause"),
  resume: () => control("resume"),
  steer: (words, box) => inConversation(() => box.steer(words)),
  retry: (words, box) => withoutWords(words, () => retry(box)),
  plan(words, box) {
    if (!words) throw new Error(tr("Say what to plan: /plan GOAL."));
    return box.send(words, "plan");
  },
  compact: (words, box) => box.send(words || "Summarise our conversation.", "compact"),
  diff: (words, box) => box.send("/diff", "diff"),
  undo: (words, box) => withoutWords(words, () => box.send("/undo", "undo")),
  apply: (words, box) => withoutWords(words, () => box.send("/apply", "apply")),
  approve: (words) => vote("approve", words),
  deny: (words) => vote("deny", words),
  edit(words) {
    const [id, rest] = openRequest(words);
    return withoutWords(rest, () => `/console/approvals/${id}/edit`);
  },
};

/** Return a function that runs the command in this text, or null if the text is an ordinary message.
 *  As in the chat apps, an unknown name counts only after a slash and without further words. */
export function parse(text) {
  const [, mark, typed, words = ""] = text.trim().match(SHAPE) ?? [];
  if (!typed) return null;
  const name = typed.toLowerCase();
  if (Object.hasOwn(COMMANDS, name)) return (box) => COMMANDS[name](words, box);
  if (Object.hasOwn(PAGES, name)) return () => openPage(name, words);
  if (ONLY_IN_APPS.includes(name)) return refusal(tr("/{name} works only in Telegram, Slack, Discord and Matrix.", { name }));
  return mark === "/" && !words ? refusal(tr("There is no command /{name}. /help lists them.", { name })) : null;
}

/** `//deny` sends the text `/deny`. */
export function unescaped(text) {
  return text[0] === "/" && parse(text.slice(1)) ? text.slice(1) : text;
}

export function escaped(text) {
  return parse(text) ? `/${text}` : text;
}

export function dismissReply() {
  byId("reply").hidden = true;
}

function reply(text) {
  byId("reply").hidden = false;
  byId("reply").firstElementChild.textContent = text;
}

function refusal(text) {
  return () => {
    throw new Error(text);
  };
}

function help() {
  const list = (names) => names.map((name) => `/${name}`).join(" ");
  reply([
    tr("These work here: {names}", { names: list(Object.keys(COMMANDS).filter((name) => name !== "start")) }),
    tr("These open a page: {names}", { names: list(Object.keys(PAGES)) }),
    tr("To send a command as text, put another slash before it."),
  ].join("\n"));
}

async function status() {
  const { unfinishedRuns } = page.session ? await call("GET", sessionPath()) : { unfinishedRuns: [] };
  const state = (run) =>
    run.approvalId ? tr("Waiting for a decision") : ({ QUEUED: tr("Queued"), PAUSED: tr("Paused") }[run.status] ?? tr("Working…"));
  const lines = unfinishedRuns.map((run) => `${state(run)}: ${run.message.slice(0, 60)}`);
  reply(lines.join("\n") || tr("Nothing is running or waiting here."));
}

function withoutWords(words, action) {
  if (words) throw new Error(tr("This command takes no further words, so nothing was done."));
  return action();
}

async function inConversation(action) {
  if (!page.session) throw new Error(tr("Nothing is running or waiting here."));
  await action();
}

function control(verb) {
  return inConversation(() => inSession(verb, {}));
}

function retry(box) {
  const button = document.querySelector(".turn:last-child [data-action=retry]");
  if (!button) throw new Error(tr("There is no finished answer to retry."));
  return box.retry(button.dataset.turn);
}

async function openPage(name, words) {
  const [, service] = (name === "connections" && words.match(/^end\s+([\w-]+)$/)) || [];
  if (service) await call("DELETE", `/api/v1/connections/${service}`);
  else if (words && name === "connections") throw new Error(tr("Use /connections or /connections end NAME."));
  else if (words) throw new Error(tr("Send /{name} by itself, and do that on the page that it opens.", { name }));
  return PAGES[name];
}

/** Return the id of the request that the words name, or else of the only card on the page, and the other words. */
function openRequest(words) {
  const [, start = "", rest] = words.match(SHORT_ID) ?? [];
  const cards = [...document.querySelectorAll("#turns .card [data-approval]")];
  const ids = [...new Set(cards.map((card) => card.dataset.approval))].filter((id) => id.startsWith(start.toLowerCase()));
  if (!ids.length) throw new Error(tr("No such request is open here."));
  if (ids.length > 1) throw new Error(tr("Several requests are open. Use the buttons on the card that you mean."));
  return [ids[0], start ? (rest ?? "") : words];
}

async function vote(choice, words) {
  const [id, reason] = openRequest(words);
  if (choice === "approve" && reason) {
    throw new Error(tr("Nothing was approved. To have something else done, deny it and give those words as the reason."));
  }
  await call("POST", `/api/v1/approvals/${id}/${choice}`, { reason });
}
