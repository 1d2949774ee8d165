// The forms for models, MCP servers, channels and rules: presets, and trying an entry before it is saved.
// A button or a form names its action in `data-entry`. `forms.js` does the saving.

import { call } from "./api.js";
import { byId, tr } from "./dom.js";
import { clearFault, markFault, valuesOf } from "./forms.js";

const form = byId("entry-form");
const ACTIONS = { test, listModels, tryCall };

document.addEventListener("click", ({ target }) => target.matches("button[data-entry]") && attempt(target, target));
document.addEventListener("submit", ({ target, submitter }) => target.dataset.entry && attempt(target, submitter));
form?.addEventListener("input", () => document.querySelectorAll(".findings").forEach((box) => box.replaceChildren()));
byId("available")?.addEventListener("change", ({ target }) => fill("name", target.value));

let suggested = "";
byId("preset")?.addEventListener("change", ({ target }) => {
  const { provider, url, name } = target.selectedOptions[0].dataset;
  // A key that was typed for one provider must not be sent to the next.
  const values = { provider, base_url: url, api_key: "", headers: "", name: "" };
  if (["", suggested].includes(byId("entry")?.value)) values.entry = suggested = name;
  for (const [id, value] of Object.entries(values)) fill(id, value);
  byId("available").hidden = true;
});

async function test() {
  show("findings", tr("Testing…"));
  const { findings } = await call("POST", `${entryPath()}/test`, entry().values);
  const tags = { ok: [tr("OK"), "good"], warning: [tr("Warning"), "warn"], problem: [tr("Problem"), "bad"] };
  show("findings", ...findings.map(({ status, text, fix }) => line(tags[status], `${text} ${fix ?? ""}`)));
}

async function listModels() {
  const names = await call("POST", `${entryPath()}/available`, entry().values);
  const first = new Option(tr("Choose from the server's models ({count})", { count: names.length }), "");
  byId("available").replaceChildren(first, ...names.map((name) => new Option(name)));
  byId("available").hidden = false;
  byId("available").focus();
}

async function tryCall() {
  const typed = Object.entries(valuesOf(byId("trial"))).map(([name, value]) => [name.replace("call.", ""), value]);
  const draft = form && entry();
  const body = { call: Object.fromEntries(typed), name: draft?.name, rule: draft?.values };
  const { action, rule, ruleName, explanation } = await call("POST", "/api/v1/guard/try", body);
  const tags = { allow: [tr("Allowed"), "good"], ask: [tr("Needs approval"), "warn"], deny: [tr("Denied"), "bad"] };
  const by = rule ? tr("Rule {number} decides.", { number: rule }) : tr("No rule decides.");
  const text = draft && ruleName === draft.name ? tr("This rule decides.") : by;
  show("verdict", line(tags[action], text), element("pre", explanation.join("\n")));
}

/** Run an action. An error is shown at its field, or else beside the form's buttons. */
async function attempt(source, button) {
  if (button.ariaDisabled) return;
  const problem = button.form.querySelector(".submit .problem");
  problem.textContent = "";
  document.querySelectorAll("[aria-invalid]").forEach(clearFault);
  button.ariaDisabled = "true";
  try {
    await ACTIONS[source.dataset.entry]();
  } catch (error) {
    button.form.querySelector(".findings").replaceChildren();
    const control = error.field && (button.form.elements[error.field] ?? form?.elements[error.field]);
    if (control?.closest(".field, .check")) markFault(control, error.message);
    else problem.textContent = error.message;
  } finally {
    button.ariaDisabled = null;
  }
}

/** An entry can be tried before it has a name. */
function entry() {
  const { entry: typed, ...values } = valuesOf(form);
  return { name: form.dataset.name || typed.trim() || "draft", values };
}

function entryPath() {
  return `${form.dataset.path}/${encodeURIComponent(entry().name)}`;
}

function fill(id, value) {
  byId(id).value = value;
  byId(id).dispatchEvent(new Event("input", { bubbles: true }));
}

function show(id, ...parts) {
  byId(id).replaceChildren(...parts);
  byId(id).scrollIntoView({ block: "nearest" });
}

function line([label, tone], text) {
  const paragraph = element("p", text);
  paragraph.prepend(element("span", label, `tag ${tone}`));
  return paragraph;
}

function element(name, textContent, className = "") {
  return Object.assign(document.createElement(name), { textContent, className });
}
