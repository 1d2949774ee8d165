// The attachments of the next message, which can be picked, pasted or dropped.

import { byId, keepFocus, tr } from "./dom.js";
import { whyUnsendable } from "./uploading.js";

const picker = byId("picker");
const { maxFiles, maxBytes, maxTotal } = picker.dataset;
let files = [];
let listener;

picker.addEventListener("change", () => {
  add(picker.files);
  picker.value = ""; // Otherwise picking the same file again would fire no event.
});
byId("message").addEventListener("paste", (event) => {
  const pasted = event.clipboardData;
  // Spreadsheets and word processors copy a picture of the text too. Paste only the text.
  if (!pasted.files.length || (pasted.getData("text/plain") && pasted.getData("text/html"))) return;
  event.preventDefault();
  add(pasted.files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files") || picker.form.hidden) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") add(event.dataTransfer.files);
  });
}
// Warn before leaving, because attachments, unlike the text, are lost on a reload.
addEventListener("beforeunload", (event) => files.length && event.preventDefault());

export const chosen = () => files;
export const onChange = (callback) => (listener = callback);
export const pickFiles = () => picker.click();
export const removeFile = (button) => remove([files[button.value]]);

export function remove(gone) {
  if (gone.length) set(files.filter((file) => !gone.includes(file)));
}

export function form(fields, attached) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) if (value !== undefined) body.set(name, value);
  for (const file of attached) body.append("attachments", file);
  return body;
}

async function add(offered) {
  const problems = [];
  for (const file of [...offered]) {
    const problem = (await whyUnsendable(file, maxBytes)) ?? whyNoRoom(file);
    if (problem) problems.push(tr("{name} was not attached: {problem}.", { name: file.name, problem }));
    else set([...files, file]);
  }
  byId("problem").textContent = problems.join(" ");
}

function whyNoRoom(file) {
  if (files.length >= maxFiles) return tr("a message takes {count} files at most", { count: maxFiles });
  if (files.reduce((total, { size }) => total + size, file.size) <= maxTotal) return null;
  return tr("a message takes {size} MiB of files at most, so send it in the next one", { size: maxTotal / 2 ** 20 });
}

function set(now) {
  files = now;
  keepFocus(byId("message"), () => byId("attached").replaceChildren(...files.map(chip)));
  listener();
}

function chip(file, value) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const item = make("li", { className: "file" });
  const button = make("button", { type: "button", className: "quiet", textContent: "✕", value });
  button.ariaLabel = tr("Remove {name}", { name: file.name });
  button.dataset.action = "removeFile";
  item.append(make("span", { textContent: file.name }), button);
  return item;
}
