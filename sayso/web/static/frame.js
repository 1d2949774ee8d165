// Behaviour that all pages share: running button actions, storing preferences and signing out.

import { call, UNREACHABLE } from "./api.js";
import { announce, byId, leave, tr } from "./dom.js";

const YEAR = 365 * 86_400;

/** Run the action that a button names in `data-action`, or a form in `data-submit`. It receives the button. */
export function wire(actions, afterwards = () => {}) {
  const run = (button, name) => attempt(button, { ...actions, signOut }[name]).then(afterwards);
  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-action]");
    // Ignore the second click of a double click, which could land on a card that has only just appeared.
    if (button && event.detail <= 1) run(button, button.dataset.action);
  });
  document.addEventListener("submit", (event) => {
    const { submit, call } = event.target.dataset;
    if (!submit && !call) return;
    event.preventDefault();
    run(event.target.querySelector("button:not([type])"), submit ?? "send");
  });
}

export function showWaiting(count) {
  if (count > Number(byId("waiting").textContent)) announce(tr("A request waits for a decision."));
  byId("waiting").textContent = count || "";
}

/** Show whether the connection is lost. When it is back, remove the errors that said otherwise. */
export function showOffline(offline) {
  if (!offline && !byId("offline").hidden) {
    for (const problem of document.querySelectorAll(".problem")) if (problem.textContent === UNREACHABLE) problem.textContent = "";
  }
  byId("offline").hidden = !offline;
}

document.addEventListener("change", ({ target }) => {
  const name = target.dataset.preference;
  if (!name) return;
  document.cookie = `sayso_${name}=${encodeURIComponent(target.value)}; path=/; max-age=${YEAR}; samesite=lax`;
  if (name === "theme") document.documentElement.dataset.theme = target.value;
  else location.assign(name === "tenant" ? "/console/agents" : location.href.split("#")[0]);
});

async function signOut() {
  await call("POST", "/logout");
  sessionStorage.clear();
  return leave("/");
}

/** Run an action and show any error. The button gets `aria-disabled`, since `disabled` would drop the focus. */
async function attempt(button, action) {
  if (button.getAttribute("aria-disabled")) return;
  const near = button.closest(".card, .question, .submit")?.querySelector(".problem");
  const problem = near ?? byId("problem");
  problem.textContent = "";
  button.setAttribute("aria-disabled", "true");
  try {
    await action(button);
  } catch (error) {
    problem.textContent = error.message;
  } finally {
    button.removeAttribute("aria-disabled");
  }
}
