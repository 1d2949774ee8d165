// Requests to the gateway's HTTP API.

import { tr } from "./dom.js";

const page = document.body.dataset;
// A page stays in the tenant that it was opened in, even if another tab switches.
export const inTenant = page.tenant ? { "X-Tenant": encodeURIComponent(page.tenant) } : {};
export const UNREACHABLE = tr("Sayso could not be reached. Try again.");

/** Return the response's data. Throws an error with a message to show, a `code`, and perhaps the `field` at fault. */
export async function call(method, path, body, headers = {}) {
  const upload = body instanceof FormData || body instanceof File;
  let envelope;
  try {
    const response = await fetch(path, {
      method,
      headers: { ...headers, ...inTenant, [page.pageHeader]: "1", ...(upload ? {} : { "Content-Type": "application/json" }) },
      body: upload ? body : JSON.stringify(body),
      signal: AbortSignal.timeout(upload ? 600_000 : 30_000),
    });
    envelope = await response.json();
  } catch {
    throw new Error(UNREACHABLE);
  }
  if (envelope.code !== 200) throw Object.assign(new Error(envelope.msg), envelope.data, { code: envelope.code });
  return envelope.data;
}

export function sessionPath() {
  return `/v1/chatbot/${page.agent}/sessions/${page.session || "new"}`;
}

export function inSession(verb, body) {
  return call("POST", `${sessionPath()}/${verb}`, body);
}

/** Return a random id. `randomUUID` is not available on a page that is served over plain HTTP. */
export function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
