// The actions of the chat page's buttons.

import { inSession, newId } from "./api.js";
import * as composer from "./composer.js";

export { pickFiles, removeFile } from "./attachments.js";
export { cancelEdit, send, steer } from "./composer.js";
export * from "./decisions.js";
export { loadEarlier } from "./transcript.js";

const messageOf = (button) => button.closest(".turn").querySelector(".bubble").textContent;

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
