// Forms that call the API.
//
// On a form: `data-call` is the method and path, where `{name}` takes that field. `data-ask` is a
// question to confirm, `data-then` where to go next, and `data-keep` keeps the fields afterwards.
// `method="dialog"` keeps a submit before this script has loaded from reloading the page and losing input.
// A form that edits something has an `id`, and the thing's version in `data-version`, which is sent as
// `If-Match`. It follows changes made elsewhere, as `merging.js` explains, and cannot undo them.
// With `data-partial` it sends only the fields that were changed.
// On a control: `data-as` names one of `READERS`, and `data-sends` is the API's field, if that is not its name.
// `data-unlisted` is a question to confirm if the value is not in its datalist. A file input is sent file by file.
// A named fieldset with `data-as="checked"` sends the values of its checked boxes as a list.
// Inside a form: `data-show` displays that response field, and `data-href` is a link with such fields in it.
// `data-if` shows when those fields are set (or with `!`, unset), and `data-when="name=a|b"` shows while that
// control has one of those values.

import { call, newId, UNREACHABLE } from "./api.js";
import { announce, leave, tr } from "./dom.js";
import { fetched } from "./live.js";
import { checkedIn, controlsOf, isChanged, merge, sending } from "./merging.js";
import { sendEach } from "./uploading.js";

const OUTDATED = 412;

const READERS = {
  text: (text) => text,
  trimmed: (text) => text.trim(),
  optional: (text) => text.trim() || null,
  number: (text) => (text ? Number(text) : null),
  json: (text) => (text.trim() ? JSON.parse(text) : null),
  list: (text) => (text.trim() ? (text.match(/[^\s,，、\[\]]+/g) ?? []) : null),
  names: (text) => (text.trim() ? text.split(/[,，、]/).map((name) => name.trim()).filter(Boolean) : null),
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
  if ([ask, ...unlisted(form)].some((question) => question && !confirm(question))) return;
  for (const part of form.querySelectorAll("[data-if]")) part.hidden = true;
  for (const control of form.elements) clearFault(control);
  let data;
  try {
    data = (await save(form)) ?? {};
  } catch (error) {
    // If the error names no field and the form has only one, which is in the path, mark that field.
    const field = error.field ?? form.dataset.call.match(/{(\w+)}/)?.[1];
    const control = [...form.elements].findLast((one) => fieldOf(one) === field && !one.matches(":disabled"));
    if (error.message === UNREACHABLE) throw error;
    if (!control?.closest(".field, .check") || (!error.field && form.querySelectorAll(".field").length > 1)) throw error;
    return markFault(control, error.message);
  }
  if (then) return leave(filled(then, data));
  if (keep === undefined && !version) form.reset();
  showChosen();
  for (const part of form.querySelectorAll("[data-show]")) part.textContent = data[part.dataset.show];
  for (const link of form.querySelectorAll("[data-href]")) link.href = filled(link.dataset.href, data);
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
  if (files) return sendEach(files, (file) => call(method, filled(path, { [files.name]: file.name }), file));
  const values = valuesOf(form);
  const url = filled(path, values);
  for (const [, name] of path.matchAll(/{(\w+)}/g)) delete values[name];
  const { partial, version } = form.dataset;
  if (partial !== undefined) {
    for (const control of enabledIn(form)) if (!isEdited(control)) delete values[fieldOf(control)];
    if (!Object.keys(values).length) return {};
  }
  const saved = sending(form);
  const data = await call(method, url, values, version ? { "If-Match": `"${version}"` } : {});
  if (version) saved();
  return data;
}

/** Return the values that a form, or a part of one, would send. */
export function valuesOf(part) {
  return Object.fromEntries(enabledIn(part).map((control) => [fieldOf(control), read(control)]));
}

const enabledIn = (part) => controlsOf(part).filter((control) => !control.matches(":disabled"));
const fieldOf = (control) => control.dataset.sends ?? control.name;

/** A choice and the controls that it reveals make sense only together, so a change of one sends them all. */
function isEdited(control) {
  const chooser = chooserOf(control);
  if (!chooser) return isChanged(control);
  return enabledIn(control.form).some((other) => [other, chooserOf(other)].includes(chooser) && isChanged(other));
}

function unlisted(form) {
  const isListed = ({ list, value }) => [...list.options].some((option) => option.value === value.trim());
  const controls = enabledIn(form).filter((control) => control.dataset.unlisted && !isListed(control));
  return controls.map(({ dataset, value }) => dataset.unlisted.replace("{value}", () => value));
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
    throw Object.assign(new Error(`${tr("This is not JSON.")} ${error.message}`), { field: fieldOf(control) });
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

/** Return the control whose value decides whether this element shows, if there is one. */
function chooserOf(element) {
  const [name] = element.closest("[data-when]")?.dataset.when.split("=") ?? [];
  return name && (element.closest("form")?.elements[name] ?? document.getElementById(name));
}

export function markFault(control, text) {
  const note = Object.assign(document.createElement("p"), { id: `fault-${newId()}`, className: "problem fault" });
  note.textContent = text;
  note.role = "alert";
  (control.closest(".check") ?? control).after(note);
  control.ariaInvalid = "true";
  control.setAttribute("aria-errormessage", note.id);
  control.closest("details")?.setAttribute("open", "");
  (control.elements?.[0] ?? control).focus();
}

export function clearFault(control) {
  document.getElementById(control.getAttribute("aria-errormessage"))?.remove();
  control.removeAttribute("aria-invalid");
  control.removeAttribute("aria-errormessage");
}
