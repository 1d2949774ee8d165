// The actions of the chat page's buttons.

import { call, inSession, newId } from "./api.js";
import * as composer from "./composer.js";

export { pickFiles, removeFile } from "./attachments.js";
export { dismissReply } from "./commands.js";
export { cancelEdit, send, steer } from "./composer.js";
export { archive, askTitle, askToDelete, closeDialog, saveTitle } from "./conversations.js";
export * from "./copying.js";
export * from "./decisions.js";
export { deleteConversation, listMore } from "./sidebar.js";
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
  return submitOnce(button, { replacesTurnId: button.dataset.turn });
}

export function command(button) {
  return submitOnce(button, { content: button.dataset.command, command: button.dataset.command.slice(1) });
}

// Pressing again after a failure sends the same id, so that nothing happens twice.
async function submitOnce(button, body) {
  button.dataset.attempt ??= newId();
  await composer.submit({ ...body, clientMessageId: button.dataset.attempt });
  delete button.dataset.attempt;
}
