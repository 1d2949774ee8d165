// The event stream of updates. Each new connection starts with the page's full state.

import { byId } from "./dom.js";
import { showOffline } from "./frame.js";
import { refresh } from "./live.js";

const RETRY_MS = 1000;
const SILENCE_MS = 25_000; // The server sends an update at least every ten seconds.

let source, timer, listener;

export function listen(onUpdate) {
  listener = onUpdate;
  // A browser allows only six connections to a host, so a hidden tab closes its connection.
  document.addEventListener("visibilitychange", () => (document.hidden ? close() : connect()));
  connect();
}

export function connect() {
  close();
  timer = setTimeout(lost, SILENCE_MS);
  const { session, before, listed = "" } = document.body.dataset;
  source = new EventSource(`/page/feed?${new URLSearchParams({ session, before, listed })}`);
  source.onerror = lost;
  source.onmessage = ({ data }) => {
    clearTimeout(timer);
    timer = setTimeout(lost, SILENCE_MS);
    if (!byId("offline").hidden) refresh(); // The stream does not cover the agent, the model or the menu.
    showOffline(false);
    listener(JSON.parse(data));
  };
}

export function close() {
  clearTimeout(timer);
  source?.close();
}

async function lost() {
  close();
  showOffline(true);
  timer = setTimeout(connect, RETRY_MS);
  // An EventSource does not say why it failed. If retrying cannot help, reload to show the error page.
  const response = await fetch(location.href, { method: "HEAD" }).catch(() => null);
  if ([401, 404].includes(response?.status)) location.reload();
}
