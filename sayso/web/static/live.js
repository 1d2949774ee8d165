// Fetches the page again, and updates its title, its forms and its `data-live` elements.
// That happens after each `data-every` seconds, and on a return to the tab unless that is "never".

import { inTenant } from "./api.js";
import { adopt, byId, partsOf, patch } from "./dom.js";
import { showOffline, showWaiting } from "./frame.js";
import { mergeForms } from "./merging.js";

const RETRY_MS = 1000;
const STEADY_MS = 700; // A card ignores clicks for this long after it moves, as they were aimed elsewhere.

let every = Number(document.body.dataset.every);
let timer;
let latest = 0;

for (const region of document.querySelectorAll("[data-live]")) adopt(region);
document.addEventListener("visibilitychange", () => document.body.dataset.every === "never" || refresh());
later(every * 1000);

export async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const own = ++latest;
  const page = await fetched();
  if (own !== latest) return;
  showOffline(!page);
  if (!page) return later(RETRY_MS);
  // The menu and the forms were drawn for another person, role or agent.
  if (page.body.dataset.drawnFor !== document.body.dataset.drawnFor) return location.reload();
  const places = new Map([...document.querySelectorAll(".card")].map((card) => [card, card.offsetTop]));
  showWaiting(Number(page.getElementById("waiting").textContent));
  document.title = page.title;
  mergeForms(page);
  for (const fresh of page.querySelectorAll("[data-live]")) {
    if (byId(fresh.id)) patch(byId(fresh.id), partsOf(fresh));
  }
  for (const [card, top] of places) if (card.isConnected && card.offsetTop !== top) steady(card);
  every = Number(page.body.dataset.every);
  later(every * 1000);
}

function later(milliseconds) {
  if (milliseconds) timer = setTimeout(refresh, milliseconds);
}

/** Return a new copy of the page, or nothing if it cannot be had. */
export async function fetched() {
  try {
    const response = await fetch(location.href, { headers: inTenant, signal: AbortSignal.timeout(15_000) });
    // If retrying cannot help, reload to show the error page, unless a running action may navigate away.
    if ([401, 403, 404].includes(response.status) && !document.querySelector("[aria-disabled]")) location.reload();
    return response.ok && new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return null;
  }
}

function steady(card) {
  card.classList.add("moved");
  setTimeout(() => card.classList.remove("moved"), STEADY_MS);
}
