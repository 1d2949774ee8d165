// Wire the page: updates to the screen, and buttons to their actions.

import * as actions from "./actions.js";
import * as composer from "./composer.js";
import { listen } from "./connection.js";
import { announce, byId, patch } from "./dom.js";
import * as transcript from "./transcript.js";

const WAITING = ".card, .answers";

listen((update) => {
  transcript.show(update);
  if ("busy" in update) composer.setBusy(update.busy);
  if (update.conversations) showConversations(update.conversations);
  if (update.requests) showRequests(update.requests);
});

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-action]");
  // A double click's second half could land on a card that has only just appeared.
  if (button && event.detail <= 1) attempt(button, actions[button.dataset.action]);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.dataset.submit) return;
  event.preventDefault();
  attempt(form.querySelector("button:not([type])"), actions[form.dataset.submit]);
});

/** Not `disabled` meanwhile, which would drop the focus. */
async function attempt(button, action) {
  if (button.getAttribute("aria-disabled")) return;
  const problem = button.closest(".card, .question")?.querySelector(".problem") ?? byId("problem");
  problem.textContent = "";
  button.setAttribute("aria-disabled", "true");
  try {
    await action(button);
  } catch (error) {
    problem.textContent = error.message;
  } finally {
    button.removeAttribute("aria-disabled");
  }
}

function showConversations(parts) {
  patch(byId("conversations"), parts);
  const current = document.querySelector("[aria-current=page]");
  if (current) byId("title").textContent = current.textContent;
  document.title = `${byId("title").textContent} · Sayso`;
}

function showRequests(parts) {
  const added = patch(byId("requests"), parts);
  byId("request-count").textContent = byId("requests").querySelectorAll(WAITING).length || "";
  byId("open-requests").hidden = !parts.length;
  if (added.some((part) => part.querySelector(WAITING))) {
    announce("A request from another conversation waits for a decision.");
  }
}
