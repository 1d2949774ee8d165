// Requests to the gateway, and which conversation they are about.

import { tr } from "./dom.js";

const page = document.body.dataset;

/** The answer's data. Throws an error whose message is meant for the person, perhaps with a `field`. */
export async function call(method, path, body) {
  const upload = body instanceof FormData || body instanceof File;
  let envelope;
  try {
    const response = await fetch(path, {
      method,
      headers: { [page.pageHeader]: "1", ...(upload ? {} : { "Content-Type": "application/json" }) },
      body: upload ? body : JSON.stringify(body),
      signal: AbortSignal.timeout(upload ? 600_000 : 30_000),
    });
    envelope = await response.json();
  } catch {
    throw new Error(tr("Sayso could not be reached. Try again."));
  }
  if (envelope.code !== 200) throw Object.assign(new Error(envelope.msg), envelope.data);
  return envelope.data;
}

export function inSession(verb, body) {
  return call("POST", `/v1/chatbot/${page.agent}/sessions/${page.session || "new"}/${verb}`, body);
}

/** Not `randomUUID`, which a page served over plain HTTP lacks. */
export function newId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
