// Exchanges an API token for a sign-in cookie, so that the browser never stores the token.

import { byId, tr } from "./dom.js";

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const token = byId("token");
  let problem = tr("That token is not valid. It may have expired or been revoked.");
  try {
    const headers = { Authorization: `Bearer ${token.value.trim().replace(/[^ -~]/g, "?")}` };
    const { data } = await (await fetch("/api/v1/login-links", { method: "POST", headers })).json();
    if (data?.url && (await fetch(`/login${new URL(data.url).search}`)).ok) {
      return location.pathname.startsWith("/login") ? location.assign("/") : location.reload();
    }
  } catch {
    problem = tr("Sayso could not be reached. Try again.");
  }
  byId("problem").textContent = problem;
  token.ariaInvalid = "true";
  token.focus();
});
