// Keeps a form in step with the server while someone is editing it.
//
// This covers each form that has an `id` and `data-call`, and is outside any `data-live` element.
// A control that the user has not changed follows the server. One that they have changed keeps their value.

const forms = [...document.querySelectorAll("form[id][data-call]")].filter((form) => !form.closest("[data-live]"));
const stored = new WeakMap(); // Maps a control to its HTML and state, as the server last had them.

for (const control of forms.flatMap(controlsOf)) {
  const template = Object.assign(document.createElement("template"), { innerHTML: control.outerHTML });
  remember(control, template.content.firstElementChild); // Someone may have typed already.
}

export function controlsOf(form) {
  return [...form.querySelectorAll(":is(input:not([type=file]), select, textarea, fieldset)[name]")];
}

export function isChanged(control) {
  return stored.get(control)?.state !== stateOf(control);
}

/** Call this as a form is sent, and its result once the server has stored the form. */
export function sending(form) {
  const sent = controlsOf(form).map((control) => [control, stateOf(control)]);
  return () => sent.forEach(([control, state]) => stored.set(control, { state }));
}

/** Update the forms from a newer copy of the page. */
export function mergeForms(page) {
  for (const form of forms) merge(form, page);
}

/**
 * Update one form, and return its clashes: the `[control, theirs]` pairs that both sides have changed.
 * A form with a clash keeps its old version, so that it cannot be saved, until `telling` says that
 * the user is being told.
 */
export function merge(form, page, telling = false) {
  const fresh = page.getElementById(form.getAttribute("id"));
  if (!fresh) return [];
  const clashes = [];
  const offered = new Map(controlsOf(fresh).map((control) => [control.name, control]));
  for (const control of controlsOf(form)) {
    const theirs = offered.get(control.name);
    const before = stored.get(control);
    if (!theirs || theirs.outerHTML === before?.html) continue;
    const changed = isChanged(control);
    const clash = changed && ![before?.state, stateOf(control)].includes(stateOf(theirs));
    if (clash && !telling) clashes.push([control, theirs]);
    else if (clash) clashes.push([replace(control, theirs, true), theirs]);
    else replace(control, theirs, changed);
  }
  if (fresh.dataset.version && (telling || !clashes.length)) form.dataset.version = fresh.dataset.version;
  form.dispatchEvent(new Event("merged", { bubbles: true }));
  return clashes;
}

function replace(control, theirs, keepValue) {
  const next = document.importNode(theirs, true);
  remember(next, theirs);
  if (keepValue) copyValue(control, next);
  for (const name of ["aria-invalid", "aria-errormessage"]) {
    if (control.hasAttribute(name)) next.setAttribute(name, control.getAttribute(name));
  }
  const focused = control === document.activeElement;
  const { selectionStart, selectionEnd } = control;
  control.replaceWith(next);
  if (focused) next.focus({ preventScroll: true });
  if (focused && Number.isInteger(selectionStart)) next.setSelectionRange(selectionStart, selectionEnd);
  return next;
}

function copyValue(from, to) {
  if (from.type === "checkbox") {
    to.checked = from.checked;
  } else if (from.type === "fieldset") {
    for (const box of to.elements) box.checked = checkedIn(from).includes(box.value);
  } else {
    // An option that is gone stays chosen, so that saving is refused and nothing else is sent in its place.
    const isGone = from.selectedOptions?.length && ![...to.options].some(({ value }) => value === from.value);
    if (isGone) to.append(from.selectedOptions[0].cloneNode(true));
    to.value = from.value;
  }
}

function remember(control, original) {
  stored.set(control, { html: original.outerHTML, state: stateOf(original) });
}

export function checkedIn(fieldset) {
  return [...fieldset.querySelectorAll(":checked")].map((box) => box.value);
}

function stateOf(control) {
  if (control.type === "fieldset") return JSON.stringify(checkedIn(control));
  return control.type === "checkbox" ? control.checked : control.value;
}
