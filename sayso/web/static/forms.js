// Forms that call the API.
//
// On a form: `data-call` is the method and path, where `{name}` takes that field. `data-ask` is a
// question to confirm, `data-then` where to go next, and `data-keep` keeps the fields afterwards.
// `method="dialog"` keeps a submit before this script has loaded from reloading the page and losing input.
// On a control: `data-as` names one of `READERS`, and a file input is sent file by file.
// A named fieldset with `data-as="checked"` sends the values of its checked boxes as a list.
// Inside a form: `data-show` displays that response field, `data-if` shows when those fields are set
// (or with `!`, unset), and `data-when="name=value"` shows while that control has that value.

import { call } from "./api.js";
import { announce, leave, tr } from "./dom.js";

const READERS = {
  text: (text) => text,
  optional: (text) => text.trim() || null,
  number: (text) => (text ? Number(text) : null),
  json: (text) => (text.trim() ? JSON.parse(text) : null),
  list: (text) => (text.trim() ? (text.match(/[^\s,，、\[\]]+/g) ?? []) : null),
  unsent: () => undefined,
};

document.addEventListener("input", ({ target }) => {
  if (!target.form) return;
  clearFault(target);
  for (const done of target.form.querySelectorAll(".done")) done.hidden = true;
  showChosen();
});
showChosen(); // A browser may have restored the controls.

export async function send({ form }) {
  const { ask, then, keep } = form.dataset;
  if (ask && !confirm(ask)) return;
  for (const part of form.querySelectorAll("[data-if]")) part.hidden = true;
  for (const control of form.elements) clearFault(control);
  let data;
  try {
    data = (await submit(form)) ?? {};
  } catch (error) {
    // If the error names no field and the form has only one, which is in the path, mark that field.
    const control = form.elements[error.field ?? form.dataset.call.match(/{(\w+)}/)?.[1]];
    if (!control?.closest(".field") || (!error.field && form.querySelectorAll(".field").length > 1)) throw error;
    return markFault(control, error.message);
  }
  if (then) return leave(filled(then, data));
  if (keep === undefined) form.reset();
  showChosen();
  for (const part of form.querySelectorAll("[data-show]")) part.textContent = data[part.dataset.show];
  for (const part of form.querySelectorAll("[data-if]")) {
    const tests = part.dataset.if.match(/\S+/g) ?? [];
    part.hidden = !tests.every((test) => (test[0] === "!" ? !data[test.slice(1)] : data[test]));
  }
  form.querySelector(".secret:not([hidden]) button")?.focus();
  announce(tr("Done."));
}

export async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code); // Select it too, since plain HTTP has no clipboard API.
  await navigator.clipboard?.writeText(code.textContent);
}

async function submit(form) {
  const [method, path] = form.dataset.call.split(" ");
  const files = form.querySelector("[type=file]");
  if (files) {
    for (const file of files.files) await call(method, filled(path, { [files.name]: file.name }), file);
    return {};
  }
  const controls = [...form.elements].filter((control) => control.name && !control.matches(":disabled"));
  const values = Object.fromEntries(controls.map((control) => [control.name, read(control)]));
  const url = filled(path, values);
  for (const [, name] of path.matchAll(/{(\w+)}/g)) delete values[name];
  return call(method, url, values);
}

function read(control) {
  if (control.type === "checkbox") return control.checked;
  if (control.dataset.as === "checked") return [...control.querySelectorAll(":checked")].map((box) => box.value);
  try {
    return READERS[control.dataset.as ?? (control.type === "number" ? "number" : "text")](control.value);
  } catch (error) {
    throw Object.assign(new Error(`${tr("This is not JSON.")} ${error.message}`), { field: control.name });
  }
}

function filled(template, values) {
  return template.replace(/{(\w+)}/g, (_, name) => encodeURIComponent(String(values[name]).trim()));
}

function showChosen() {
  for (const part of document.querySelectorAll("[data-when]")) {
    const [name, value] = part.dataset.when.split("=");
    part.hidden = part.disabled = document.getElementById(name).value !== value;
  }
}

function markFault(control, text) {
  const note = Object.assign(document.createElement("p"), { id: `${control.id}-fault`, className: "problem" });
  note.textContent = text;
  note.role = "alert";
  control.after(note);
  control.ariaInvalid = "true";
  control.setAttribute("aria-errormessage", note.id);
  control.closest("details")?.setAttribute("open", "");
  control.focus();
}

function clearFault(control) {
  document.getElementById(`${control.id}-fault`)?.remove();
  control.removeAttribute("aria-invalid");
  control.removeAttribute("aria-errormessage");
}
