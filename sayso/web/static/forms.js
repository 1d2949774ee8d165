// Forms that call the API.
//
// On a form: `data-call` is the method and path, where `{name}` takes that field. `data-ask` is a
// question to confirm, `data-then` where to go next, and `data-keep` keeps the fields afterwards.
// `method="dialog"` keeps a submit before this script has loaded from reloading the page and losing input.
// A form that edits something has an `id`, and the thing's version in `data-version`, which is sent as
// `If-Match`. It follows changes made elsewhere, as `merging.js` explains, and cannot undo them.
// With `data-partial` it sends only the fields that were changed.
// On a control: `data-as` names one of `READERS`, and a file input is sent file by file.
// A named fieldset with `data-as="checked"` sends the values of its checked boxes as a list.
// Inside a form: `data-show` displays that response field, `data-if` shows when those fields are set
// (or with `!`, unset), and `data-when="name=a|b"` shows while that control has one of those values.

import { call, newId } from "./api.js";
import { announce, leave, tr } from "./dom.js";
import { fetched } from "./live.js";
import { checkedIn, controlsOf, isChanged, merge, sending } from "./merging.js";

const OUTDATED = 412;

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
  clearFault(target.closest("fieldset[name]") ?? target);
  for (const done of target.form.querySelectorAll(".done")) done.hidden = true;
  showChosen();
});
document.addEventListener("merged", showChosen);
showChosen(); // A browser may have restored the controls.

export async function send({ form }) {
  const { ask, then, keep, version } = form.dataset;
  if (ask && !confirm(ask)) return;
  for (const part of form.querySelectorAll("[data-if]")) part.hidden = true;
  for (const control of form.elements) clearFault(control);
  let data;
  try {
    data = (await save(form)) ?? {};
  } catch (error) {
    // If the error names no field and the form has only one, which is in the path, mark that field.
    const control = form.elements[error.field ?? form.dataset.call.match(/{(\w+)}/)?.[1]];
    if (!control?.closest(".field, .check") || (!error.field && form.querySelectorAll(".field").length > 1)) throw error;
    return markFault(control, error.message);
  }
  if (then) return leave(filled(then, data));
  if (keep === undefined && !version) form.reset();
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

/** Submit a form. If it is outdated, take in what changed, and try again unless the same field changed. */
async function save(form) {
  try {
    return await submit(form);
  } catch (error) {
    const { version } = form.dataset;
    const page = error.code === OUTDATED && (await fetched());
    if (!page) throw error;
    const clashes = merge(form, page, true);
    if (!clashes.length && form.dataset.version !== version) return submit(form);
    for (const [control, theirs] of clashes.reverse()) {
      markFault(control, tr("This was changed elsewhere to: {value}", { value: shown(theirs) || "–" }));
    }
    throw clashes.length ? new Error(tr("Nothing was saved. Save again to replace the other change with yours.")) : error;
  }
}

async function submit(form) {
  const [method, path] = form.dataset.call.split(" ");
  const files = form.querySelector("[type=file]");
  if (files) {
    for (const file of files.files) await call(method, filled(path, { [files.name]: file.name }), file);
    return {};
  }
  const controls = controlsOf(form).filter((control) => !control.matches(":disabled"));
  const values = Object.fromEntries(controls.map((control) => [control.name, read(control)]));
  const url = filled(path, values);
  for (const [, name] of path.matchAll(/{(\w+)}/g)) delete values[name];
  const { partial, version } = form.dataset;
  if (partial !== undefined) for (const control of controls) if (!isEdited(control)) delete values[control.name];
  const saved = sending(form);
  const data = await call(method, url, values, version ? { "If-Match": `"${version}"` } : {});
  if (version) saved();
  return data;
}

/** A control also counts as edited if a changed choice has revealed it. */
function isEdited(control) {
  const part = control.closest("[data-when]");
  return isChanged(control) || (part !== null && isChanged(chooserOf(part)));
}

function shown(control) {
  if (control.type === "checkbox") return control.checked ? tr("on") : tr("off");
  if (control.type === "fieldset") return checkedIn(control).join(", ");
  return control.selectedOptions?.[0]?.text ?? control.value;
}

function read(control) {
  if (control.type === "checkbox") return control.checked;
  if (control.dataset.as === "checked") return checkedIn(control);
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
    part.hidden = part.disabled = !part.dataset.when.split("=")[1].split("|").includes(chooserOf(part).value);
  }
}

function chooserOf(part) {
  const [name] = part.dataset.when.split("=");
  return part.closest("form")?.elements[name] ?? document.getElementById(name);
}

function markFault(control, text) {
  const note = Object.assign(document.createElement("p"), { id: `fault-${newId()}`, className: "problem fault" });
  note.textContent = text;
  note.role = "alert";
  (control.closest(".check") ?? control).after(note);
  control.ariaInvalid = "true";
  control.setAttribute("aria-errormessage", note.id);
  control.closest("details")?.setAttribute("open", "");
  control.focus();
}

function clearFault(control) {
  document.getElementById(control.getAttribute("aria-errormessage"))?.remove();
  control.removeAttribute("aria-invalid");
  control.removeAttribute("aria-errormessage");
}
