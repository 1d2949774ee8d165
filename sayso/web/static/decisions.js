// The actions of a card's buttons.

import { call } from "./api.js";
import { leave, tr } from "./dom.js";

const groupOf = (button) => button.closest("[data-approval]");

export function decide(button) {
  const { choice, grant } = button.dataset;
  const { approval } = groupOf(button).dataset;
  const reason = groupOf(button).querySelector("input")?.value;
  if (choice === "approve" && reason?.trim()) {
    throw new Error(tr("Nothing was approved. This text is for a denial, and cannot change what runs. Clear it to approve, or press Deny to send it to the agent."));
  }
  return vote(button, `/api/v1/approvals/${approval}/${choice}`, { reason, grant });
}

/** Send only the fields that were changed, since a browser alters the line endings of the rest. */
export async function saveEdit({ form }) {
  const lines = (text) => text.replace(/\r\n?/g, "\n");
  const changed = [...form.querySelectorAll("textarea")].filter((area) => area.value !== lines(area.defaultValue));
  const fields = Object.fromEntries(changed.map((area) => [JSON.parse(area.dataset.name), area.value]));
  await call("POST", `/api/v1/approvals/${form.dataset.approval}/edit`, { fields });
  return leave(form.dataset.then);
}

export function answer(button) {
  const { approval } = groupOf(button).dataset;
  const answer = button.value || groupOf(button).querySelector("input").value;
  return vote(button, `/api/v1/approvals/${approval}/answer`, { answer });
}

export function unfold(button) {
  const card = button.closest(".card");
  for (const part of card.querySelectorAll("details")) part.open = true;
  card.querySelector("summary").focus({ preventScroll: true }); // The button is hidden now.
  card.scrollIntoView();
}

export function recover(button) {
  const { run } = groupOf(button).dataset;
  return vote(button, `/api/v1/runs/${run}/recover`, { action: button.dataset.choice });
}

/** Send a vote, and dim the card until an update replaces it. */
async function vote(button, path, body) {
  await call("POST", path, body);
  groupOf(button).classList.add("sent");
}
