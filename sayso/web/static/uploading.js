// Sends a form's files one by one, so that a file that is refused does not hold up the others.

import { tr } from "./dom.js";

/** Return why a file cannot be sent, or null. */
export async function whyUnsendable(file, maxBytes) {
  if (file.size > maxBytes) return tr("it is over the limit of {size} MiB", { size: maxBytes / 2 ** 20 });
  return file.slice(0, 1).arrayBuffer().then(() => null, () => tr("it is a folder, or cannot be read"));
}

/** Send each file of an input. Those that fail stay in it, and are named in the error that this throws. */
export async function sendEach(input, send) {
  const files = [...input.files];
  const failed = new DataTransfer();
  const lines = [];
  for (const file of files) {
    const problem = (await whyUnsendable(file, input.dataset.maxBytes)) ?? (await send(file).then(() => null, (error) => error.message));
    if (problem === null) continue;
    failed.items.add(file);
    lines.push(problem.includes(file.name) ? problem : `${file.name}: ${problem}`);
  }
  if (!lines.length) return;
  input.files = failed.files;
  const summary = tr("Uploaded {done} of {count}. These were not uploaded:", { done: files.length - lines.length, count: files.length });
  throw Object.assign(new Error([summary, ...lines].join("\n")), { field: input.name });
}
