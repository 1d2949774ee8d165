// Shows the conversation's turns, and scrolls to follow new content.

import { call } from "./api.js";
import { announce, arrange, byId, keepFocus, patch } from "./dom.js";

const list = byId("turns");
const scroller = byId("scroller");
const earlier = byId("earlier");
let loaded = false;
let following = true; // Whether the view is scrolled to the end, and so should stay there.
let lastTop = 0;
let lastErasure;
let sought = document.body.dataset.at; // The turn that a search hit leads to.

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 24) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
});
new ResizeObserver(follow).observe(scroller);
list.addEventListener("load", follow, true); // A picture changes the height when it loads.

export function show({ order, more, erasure, turns = [] }) {
  if (order) keepFocus(scroller, () => setLatest(order, more, erasure));
  for (const turn of turns) fill(turn, loaded);
  if (order || turns.length) follow();
  if (sought && byId(sought)) showHit(byId(sought));
  loaded = true;
}

export function goToEnd() {
  following = true;
  follow();
}

export async function loadEarlier() {
  const first = list.firstElementChild;
  const { turns, more } = await call("GET", `/page/turns-before/${first.id}`);
  if (first !== list.firstElementChild) return;
  const top = first.getBoundingClientRect().top;
  list.prepend(...turns.map((turn) => article(turn.id)));
  for (const turn of turns) fill(turn, false);
  keepFocus(scroller, () => (earlier.hidden = !more));
  scroller.scrollTop += first.getBoundingClientRect().top - top;
}

/** Scroll to a turn, and mark the words that the URL's fragment names. */
function showHit(turn) {
  sought = following = false;
  turn.classList.add("sought");
  const hit = new URLSearchParams(location.hash.slice(1));
  const words = hit.get("mark")?.match(/\S+/g) ?? [];
  const parts = { user: ".bubble", assistant: ".prose, .plan" }[hit.get("role")] ?? ".question, .verdict";
  const ranges = [];
  const texts = document.createTreeWalker(turn, NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    if (!text.parentElement.closest(parts)) continue;
    for (const word of words) {
      const start = text.data.indexOf(word);
      if (start < 0) continue;
      ranges.push(new Range());
      ranges.at(-1).setStart(text, start);
      ranges.at(-1).setEnd(text, start + word.length);
    }
  }
  CSS.highlights?.set("found", new Highlight(...ranges));
  const top = (ranges[0] ?? turn).getBoundingClientRect().top - scroller.getBoundingClientRect().top;
  scroller.scrollTop += top - scroller.clientHeight / 3;
}

function follow() {
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

/** Show the latest turns. Earlier turns stay on the page if there is no gap, and nobody was erased since. */
function setLatest(order, more, erasure) {
  const held = erasure === lastErasure ? [...list.children] : [];
  lastErasure = erasure;
  const above = more ? held.slice(0, Math.max(held.indexOf(byId(order[0])), 0)) : [];
  arrange(list, [...above, ...order.map(article)]);
  if (!above.length) earlier.hidden = !more;
}

function article(id) {
  return byId(id) ?? Object.assign(document.createElement("article"), { id, className: "turn" });
}

function fill({ id, status, parts }, aloud) {
  const turn = byId(id);
  if (!turn) return;
  const news = patch(turn, parts).flatMap((part) => [...part.querySelectorAll("[data-announce]")]);
  // A screen reader gets the answer once it is complete, and not word by word.
  if (status === "COMPLETED" && turn.dataset.status !== status) {
    news.push(...turn.querySelectorAll(".prose"));
  }
  turn.dataset.status = status;
  if (aloud && news.length) announce(news.map((element) => element.textContent).join(" "));
}
