// Renames, archives and deletes a conversation, on the chat page and on the Conversations page.

import { call } from "./api.js";
import { announce, byId, tr } from "./dom.js";

let chosen; // The `data-` values of the conversation that an open dialog is about.

// A menu is in the top layer, where it would otherwise be centred on the screen.
document.addEventListener("toggle", ({ target, newState }) => {
  if (newState !== "open" || !target.matches(".conversation .menu")) return;
  const { right, top, bottom } = target.previousElementSibling.getBoundingClientRect();
  const fits = bottom + target.offsetHeight < innerHeight;
  target.style.top = `${fits ? bottom : top - target.offsetHeight}px`;
  target.style.left = `${Math.max(right - target.offsetWidth, 0)}px`;
}, true);

export function askTitle(button) {
  const { title } = open("renaming", button).querySelector("form").elements;
  title.value = chosen.title;
  title.ariaInvalid = null;
  title.select();
}

export async function saveTitle({ form }) {
  const { title } = form.elements;
  try {
    await call("PUT", chosen.path, { title: title.value });
  } catch (error) {
    if (error.field) title.ariaInvalid = "true";
    title.focus();
    throw error;
  }
  closeDialog(form);
}

export async function archive(button) {
  const { path, archived } = choose(button);
  await call("PUT", path, { archived: archived !== "true" });
  announce(tr("Done."));
}

export function askToDelete(button) {
  open("deleting", button);
  byId("deleting-title").textContent = chosen.title;
}

export async function deleteConversation(button) {
  await call("DELETE", chosen.path);
  closeDialog(button);
  announce(tr("Done."));
}

export function closeDialog(inside) {
  inside.closest("dialog").close();
}

function choose(button) {
  button.closest(".menu").hidePopover();
  return { ...button.closest(".conversation").dataset };
}

function open(id, button) {
  chosen = choose(button);
  byId(id).querySelector(".problem").textContent = "";
  byId(id).showModal();
  return byId(id);
}
