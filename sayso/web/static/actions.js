// What buttons do. A button names one of these in `data-action`, and is passed to it.

import { call, inSession, newId } from "./api.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";

export { pickFiles, removeFile } from "./attachments.js";
export { cancelEdit, send, steer } from "./composer.js";
export { loadEarlier } from "./transcript.js";

const groupOf = (button) => button.closest("[data-approval]");
const messageOf = (button) => button.closest(".turn").querySelector(".bubble").textContent;

export function decide(button) {
  const { choice, grant } = button.dataset;
  const { approval } = groupOf(button).dataset;
  const reason = groupOf(button).querySelector("input")?.value;
  return vote(button, `/api/v1/approvals/${approval}/${choice}`, { reason, grant });
}

export function answer(button) {
  const { approval } = groupOf(button).dataset;
  const answer = button.value || groupOf(button).querySelector("input").value;
  return vote(button, `/api/v1/approvals/${approval}/answer`, { answer });
}

export function recover(button) {
  const { run } = groupOf(button).dataset;
  return vote(button, `/api/v1/runs/${run}/recover`, { action: button.dataset.choice });
}

export function control({ dataset }) {
  return inSession(dataset.verb, { clientMessageId: dataset.message });
}

export function edit(button) {
  composer.edit(messageOf(button), button.dataset.turn);
}

export async function retry(button) {
  button.dataset.attempt ??= newId();
  await composer.submit(messageOf(button), button.dataset.attempt, button.dataset.turn);
  delete button.dataset.attempt;
}

export function openRequests() {
  byId("inbox").showModal();
}

export async function signOut() {
  await call("POST", "/logout");
  sessionStorage.clear();
  location.assign("/");
}

/** The card is dimmed until the update that replaces it. */
async function vote(button, path, body) {
  await call("POST", path, body);
  groupOf(button).classList.add("sent");
}
