// The chat page's list of conversations, and the title of the one that is open.

import { sessionPath } from "./api.js";
import { close, connect } from "./connection.js";
import * as conversations from "./conversations.js";
import { byId, leave, patch } from "./dom.js";

const page = document.body.dataset;
const more = byId("more-chats");
const STEP = 50;
let naming; // Cancels this page's one request for a title.

export function show({ conversations: links, moreListed, session, busy }) {
  if (links) {
    patch(byId("conversations"), links);
    more.hidden = !moreListed;
  }
  if (session) showTitle(session);
  // The model is asked only while the conversation is idle, and a new turn goes first.
  if (busy) naming?.abort();
  else if (session?.wantsTitle && "modelTitles" in page && !("foreign" in page)) askForTitle();
}

export function listMore() {
  const listed = byId("conversations").children.length;
  if (listed >= Number(more.dataset.most)) return leave("/console/conversations?show=mine");
  page.listed = listed + STEP;
  connect();
}

export async function deleteConversation(button) {
  close(); // Otherwise the end of the stream would bring up the page that says it is gone.
  try {
    await conversations.deleteConversation(button);
  } catch (error) {
    connect();
    throw error;
  }
  sessionStorage.removeItem(`draft:${page.session}`);
  return leave("/");
}

function showTitle({ title, archived }) {
  if (title) byId("title").textContent = title;
  document.title = `${byId("title").textContent} · Sayso`;
  byId("archived").hidden = !archived;
  Object.assign(byId("manage").firstElementChild.dataset, { path: sessionPath(), title, archived });
}

/** If this fails, the conversation keeps the title that was made from its first message. */
function askForTitle() {
  const key = `titled:${page.session}`;
  if (naming || sessionStorage.getItem(key)) return;
  sessionStorage.setItem(key, "1");
  naming = new AbortController();
  const { signal } = naming;
  fetch(`${sessionPath()}/title`, { method: "POST", headers: { [page.pageHeader]: "1" }, signal }).catch(() => {});
}
