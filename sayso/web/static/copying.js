// The copy buttons of answers and code blocks.

import { announce, tr } from "./dom.js";

const CONFIRM_MS = 1500;

export function copyAnswer(button) {
  return copy(button, button.dataset.text);
}

export function copyCode(button) {
  return copy(button, button.nextElementSibling.textContent.replace(/\n$/, ""));
}

async function copy(button, text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    copyWithoutClipboardApi(text);
  }
  announce(tr("Copied."));
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), CONFIRM_MS);
}

/** A page that is served over plain HTTP has only the older command. */
function copyWithoutClipboardApi(text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  const done = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  if (!done) throw new Error(tr("The browser did not allow copying. Select the text instead."));
}
