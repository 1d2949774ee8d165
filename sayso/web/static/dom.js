// Put the server's fragments on the page without disturbing the reader.

export const byId = (id) => document.getElementById(id);

const TYPED = "input:not([type=hidden])";
const words = JSON.parse(byId("words").textContent);
const { lang } = document.documentElement;
const locale = navigator.languages.find((tag) => tag.startsWith(lang)) ?? lang;
const drawn = new WeakMap(); // For each container, by key: its element and that element's HTML.
const dates = new Intl.DateTimeFormat(locale, { dateStyle: "medium", timeStyle: "short" });

/** Our own words in the page's language. `text` is a literal, with `{name}` for each value. */
export function tr(text, values = {}) {
  return (words[text] ?? text).replace(/{(\w+)}/g, (_, name) => values[name]);
}

/** A container's children as parts, each by its `data-key` or else its place. */
export function partsOf(container) {
  return [...container.children].map((child, place) => [child.dataset.key ?? place, child.outerHTML]);
}

/** Let `patch` take over what the server put in a container. */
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

/** Make a container hold these `[key, html]` parts; null keeps a part. Returns the new ones. */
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
  if (focused.isConnected) focused.focus({ preventScroll: true }); // Moving it drops the focus.
  return added;
}

/** Make these a container's children, moving as few as possible. */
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

/** If the change takes away what has the focus, the refuge gets it, and never another button. */
export function keepFocus(refuge, change) {
  const focused = document.activeElement;
  const shows = () => focused.getClientRects().length > 0;
  const showed = shows();
  change();
  if (showed && !shows()) focusOn(refuge);
}

/** Never settles, so that nothing which follows the action can call the navigation off. */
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

/** The new element takes over what the reader had opened, typed or focused in the old. */
function succeed(old, element) {
  const focused = old.contains(document.activeElement) && document.activeElement;
  if (old.open) element.open = true;
  const field = element.querySelector(TYPED);
  if (field) field.value = old.querySelector(TYPED)?.value ?? "";
  old.replaceWith(element);
  if (focused) {
    const twin = focused.matches("input") ? field : element.querySelector("summary");
    focusOn(twin ?? element);
  }
}
