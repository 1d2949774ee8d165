// Puts the server's HTML fragments on the page, keeping the focus, typed text and open sections.

export const byId = (id) => document.getElementById(id);

const TYPED = "input:not([type=hidden])";
const words = JSON.parse(byId("words").textContent);
const { lang } = document.documentElement;
export const locale = navigator.languages.find((tag) => tag.startsWith(lang)) ?? lang;
const drawn = new WeakMap(); // Maps a container to its parts: the element and HTML for each key.
const dates = new Intl.DateTimeFormat(locale, { dateStyle: "medium", timeStyle: "short" });

/** Translate into the page's language. `text` must be a literal, with `{name}` for each value. */
export function tr(text, values = {}) {
  return (words[text] ?? text).replace(/{(\w+)}/g, (_, name) => values[name]);
}

/** Return a container's children as `[key, html]` parts. The key is `data-key`, or else the index. */
export function partsOf(container) {
  return [...container.children].map((child, place) => [child.dataset.key ?? place, child.outerHTML]);
}

/** Record a container's server-rendered children, so that `patch` can update them. */
export function adopt(container) {
  const parts = partsOf(container).map(([key, html], place) => [key, { html, element: container.children[place] }]);
  drawn.set(container, new Map(parts));
}

export function localTimes(root) {
  for (const time of root.querySelectorAll("time")) {
    time.title = time.dateTime = time.textContent;
    time.textContent = dates.format(new Date(time.dateTime));
  }
}

/** Make a container hold these `[key, html]` parts; a null `html` keeps that part. Returns the new elements. */
export function patch(container, parts) {
  const before = drawn.get(container) ?? new Map();
  const now = new Map();
  const added = [];
  const focused = document.activeElement;
  for (const [key, html] of parts) {
    const old = before.get(key);
    if (old && (html === null || html === old.html)) {
      now.set(key, old);
    } else if (html !== null) {
      const element = build(html);
      if (old) succeed(old.element, element);
      now.set(key, { element, html });
      added.push(element);
    }
  }
  drawn.set(container, now);
  keepFocus(container, () => arrange(container, Array.from(now.values(), (part) => part.element)));
  if (focused.isConnected) focused.focus({ preventScroll: true }); // Moving an element drops its focus.
  return added;
}

/** Make these elements a container's children, moving as few as possible. */
export function arrange(container, elements) {
  const wanted = new Set(elements);
  for (const child of [...container.children]) {
    if (!wanted.has(child)) child.remove();
  }
  let next = container.firstElementChild;
  for (const element of elements) {
    if (element === next) next = next.nextElementSibling;
    else container.insertBefore(element, next);
  }
}

/** Apply a change. If that hides the focused element, focus `refuge`, so that no other button gets the focus. */
export function keepFocus(refuge, change) {
  const focused = document.activeElement;
  const shows = () => focused.getClientRects().length > 0;
  const showed = shows();
  change();
  if (showed && !shows()) focusOn(refuge);
}

/** Go to a URL. The promise never settles, so that no later code can cancel the navigation. */
export function leave(url) {
  location.assign(url);
  return new Promise(() => {});
}

export function announce(text) {
  byId("announcer").textContent = text;
}

function focusOn(element) {
  if (element.tabIndex < 0) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

function build(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  localTimes(template.content);
  return template.content.firstElementChild;
}

/** Replace an element, and carry over its open state, typed text and focus. */
function succeed(old, element) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  if (old.open) element.open = true;
  const [before, after] = [old, element].map((root) => root.querySelectorAll("details"));
  if (before.length === after.length) before.forEach(({ open }, place) => (after[place].open = open));
  const field = element.querySelector(TYPED);
  if (field) field.value = old.querySelector(TYPED)?.value ?? "";
  old.replaceWith(element);
  if (focused) {
    const twin = focused.matches("input") ? field : element.querySelector("summary");
    focusOn(twin ?? element);
  }
}
