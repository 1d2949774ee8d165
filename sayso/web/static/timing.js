// The times of a schedule's form: the browser's time zone, and a preview of the next runs.

import { call } from "./api.js";
import { byId, locale, tr } from "./dom.js";
import { valuesOf } from "./forms.js";

const PAUSE_MS = 200;
const here = Intl.DateTimeFormat().resolvedOptions().timeZone;
const timing = byId("timing");
let timer;
let latest = 0;

if (timing) {
  byId("zones").append(...Intl.supportedValuesOf("timeZone").map((zone) => new Option(zone)));
  if ("local" in byId("timezone").dataset && here) byId("timezone").defaultValue = here;
  for (const type of ["input", "reset", "merged"]) timing.closest("form").addEventListener(type, soon);
  timing.closest("details").addEventListener("toggle", soon);
  soon();
}

function soon() {
  clearTimeout(timer);
  timer = setTimeout(preview, PAUSE_MS);
}

async function preview() {
  const own = ++latest;
  const isComplete = [...timing.querySelectorAll("input")].every((input) => input.checkValidity());
  const isWanted = isComplete && timing.closest("details").open && byId("kind").value !== "webhook";
  const lines = isWanted ? await nextRuns() : [];
  if (own !== latest) return;
  const list = byId("preview").querySelector("ol");
  byId("preview").hidden = !lines.length;
  // A screen reader would read out every replacement.
  if (list.textContent === lines.join("")) return;
  list.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
}

async function nextRuns() {
  try {
    const { nextRuns, timezone } = await call("POST", "/api/v1/schedules/preview", valuesOf(timing));
    return nextRuns.map((time) => {
      const full = inWords(time, { timeZone: timezone, year: "numeric", month: "short", day: "numeric" });
      const [there, yours] = [timezone, here].map((timeZone) => inWords(time, { timeZone }));
      return there === yours ? full : tr("{time} ({yours} for you)", { time: full, yours });
    });
  } catch (error) {
    return [error.message];
  }
}

function inWords(time, options) {
  return new Date(time).toLocaleString(locale, { weekday: "short", hour: "numeric", minute: "2-digit", ...options });
}
