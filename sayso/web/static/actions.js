// What buttons do. A button names one of these in `data-action`, and is passed to it.

import { call, inSession, newId } from "./api.js";
import * as composer from "./composer.js";
import { byId } from "./dom.js";

export { pickFiles, removeFile } from "./attachments.js";
export { cancelEdit, send, steer } from "./composer.js";
export { loadEarlier } from "./transcript.js";

const messageOf = (button) => button.closest(".turn").querySelector(".bubble").textContent;

export function decide(button) {
  const { approval, choice } = button.dataset;
  const reason = button.parentElement.querySelector("input").value;
  return vote(button, `/api/v1/approvals/${approval}/${choice}`, { reason });
}

export function answer(button) {
  const { form } = button;
  const answer = button.value || form.querySelector("input").value;
  return vote(button, `/api/v1/approvals/${form.dataset.approval}/answer`, { answer });
}

export function recover(button) {
  const { run, choice } = button.dataset;
  return vote(button, `/api/v1/runs/${run}/recover`, { action: choice });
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
  button.parentElement.classList.add("sent");
}
