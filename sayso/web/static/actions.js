// The actions of the chat page's buttons.

import { call, inSession, newId } from "./api.js";
import * as composer from "./composer.js";

export { pickFiles, removeFile } from "./attachments.js";
export { cancelEdit, send, steer } from "./composer.js";
export * from "./decisions.js";
export { loadEarlier } from "./transcript.js";

const messageOf = (button) => button.closest(".turn").querySelector(".bubble").textContent;

export function control({ dataset }) {
  return inSession(dataset.verb, { clientMessageId: dataset.message });
}

export function continueRun({ dataset }) {
  return call("POST", `/api/v1/runs/${dataset.run}/continue`, {});
}

export function edit(button) {
  composer.edit(messageOf(button), button.dataset.turn);
}

export function retry(button) {
  return submitOnce(button, messageOf(button), button.dataset.turn);
}

export function command(button) {
  return submitOnce(button, button.dataset.command);
}

// Pressing again after a failure sends the same id, so that nothing happens twice.
async function submitOnce(button, content, replaces) {
  button.dataset.attempt ??= newId();
  await composer.submit(content, button.dataset.attempt, replaces);
  delete button.dataset.attempt;
}
