// The conversation: its lines, those that wait at its end, and whether the view follows it.

import { make, onceAFrame } from "./dom.js";
import { onNewDay, stamp } from "./stamp.js";
import { nameTag, sentence, speech } from "./text.js";

const MOST_ENTRIES = 1000;
// While the member reads further up, nothing there goes until there are this many.
const MOST_WHILE_READING = 5000;

/** @typedef {import("./session.js").Entry} Entry */

/** Where the member is reading: how far the top of that entry is above the view. @typedef {{ index: number, offset: number, unseen: number }} Place */

/** @param {Entry} entry @returns {HTMLElement} */
function draw({ kind, who, to, text, quote, time = Date.now() }) {
  const body = make("span");
  if (who) body.append(nameTag(who), " ");
  if (to) body.append("→ ", nameTag(to), " ");
  body.append(...(who ? [speech(text)] : sentence(text)));
  if (quote) body.append(speech(quote));
  const line = make("p", stamp(time), body);
  line.className = kind;
  return line;
}

export class Log {
  /** Each has its element in the box, in this order, before those that wait. @type {Entry[]} */
  #entries = [];
  /** By their numbers. @type {Map<number, HTMLElement>} */
  #waiting = new Map();
  #box;
  #newLines;
  #edit;
  /** Whether the newest line is kept in view. */
  #follows = true;
  /** The elements that have a finger on them. @type {Set<EventTarget>} */
  #touched = new Set();
  #lastTop = 0;
  #unseen = 0;
  #settleSoon = onceAFrame(() => this.#settle());

  /**
   * @param {HTMLElement} box
   * @param {HTMLElement} newLines The button that leads back to the end.
   * @param {(typed: string) => void} edit Takes a failed line back.
   */
  constructor(box, newLines, edit) {
    this.#box = box;
    this.#newLines = newLines;
    this.#edit = edit;
    box.addEventListener("scroll", () => this.#onScroll());
    // A scroll that a script makes cancels the member's own, which begins before its first scroll event.
    box.addEventListener("wheel", (event) => event.deltaY < 0 && !event.ctrlKey && this.#stopFollowing(), { passive: true });
    box.addEventListener("keydown", (event) => ["ArrowUp", "PageUp", "Home"].includes(event.key) && this.#stopFollowing());
    box.addEventListener("touchstart", (event) => this.#onTouchStart(event.target ?? box), { passive: true });
    newLines.addEventListener("click", () => this.follow());
    new ResizeObserver(this.#settleSoon).observe(box);
    onNewDay(() => this.#restamp());
  }

  /** @returns {Entry[]} */
  get entries() {
    return this.#follows ? this.#entries.slice(-MOST_ENTRIES) : this.#entries;
  }

  /** Its index counts from the end, since older entries may not be saved. Null while the view follows. @returns {Place | null} */
  get place() {
    if (this.#follows) return null;
    const { top } = this.#box.getBoundingClientRect();
    const lines = [...this.#box.children];
    const index = lines.findIndex((line) => line.getBoundingClientRect().bottom > top);
    if (index < 0) return null;
    return { index: this.#entries.length - index, offset: top - lines[index].getBoundingClientRect().top, unseen: this.#unseen };
  }

  /** @param {Place} place */
  returnTo({ index, offset, unseen }) {
    const line = this.#box.children[Math.max(this.#entries.length - index, 0)];
    if (!line) return;
    this.#follows = false;
    this.#unseen = unseen;
    this.#scrollTo(this.#box.scrollTop + line.getBoundingClientRect().top - this.#box.getBoundingClientRect().top + offset);
  }

  /** @param {Entry} entry */
  add(entry) {
    entry.time ??= Date.now();
    const line = draw(entry);
    if (entry.failure) this.#markFailed(line, entry.failure);
    this.#box.insertBefore(line, this.#waiting.values().next().value ?? null);
    this.#entries.push(entry);
    if (!this.#isMoving && entry.who) this.#unseen++;
    // A hidden tab has no frames.
    if (this.#entries.length > MOST_WHILE_READING) this.#keepLast(MOST_WHILE_READING - MOST_ENTRIES);
    this.#settleSoon();
  }

  /** @param {number} number @param {Entry} entry */
  addWaiting(number, entry) {
    const line = draw(entry);
    line.classList.add("waiting");
    line.append(make("small"));
    this.#waiting.set(number, line);
    this.#box.append(line);
    this.#settleSoon();
  }

  /** @param {number} number */
  removeWaiting(number) {
    this.#remove(this.#waiting.get(number));
    this.#waiting.delete(number);
    this.#settleSoon();
  }

  /** A line that is sent again has failed no longer. @param {string} typed */
  removeFailed(typed) {
    const index = this.#entries.findIndex(({ failure }) => failure?.typed === typed);
    if (index < 0) return;
    this.#entries.splice(index, 1);
    this.#remove(this.#box.children[index]);
    this.#settleSoon();
  }

  /** @param {string} words Why they wait. */
  labelWaiting(words) {
    for (const line of this.#waiting.values()) {
      if (line.lastChild && line.lastChild.textContent !== words) line.lastChild.textContent = words;
    }
  }

  clear() {
    this.#entries = [];
    this.#waiting.clear();
    this.#box.replaceChildren();
    this.follow();
  }

  follow() {
    this.#follows = true;
    this.#settleSoon();
  }

  /** Whether the view moves with each new line. A finger holds it still. @returns {boolean} */
  get #isMoving() {
    return this.#follows && this.#touched.size === 0;
  }

  /** @param {HTMLElement} line @param {{ reason: string, typed: string }} failure */
  #markFailed(line, { reason, typed }) {
    const button = make("button", "Edit");
    button.onclick = () => this.#edit(typed);
    line.classList.add("failed");
    line.append(make("small", ...sentence(`not sent: ${reason} `), button));
  }

  #restamp() {
    for (const [index, { time = 0 }] of this.#entries.entries()) {
      this.#box.children[index].firstChild?.replaceWith(stamp(time));
    }
    this.#settleSoon();
  }

  /** @param {Element | null | undefined} line */
  #remove(line) {
    if (line?.contains(document.activeElement)) this.#box.focus({ preventScroll: true });
    line?.remove();
  }

  /** What is in view stays there. @param {number} count */
  #keepLast(count) {
    const excess = this.#entries.splice(0, this.#entries.length - count).length;
    if (excess === 0) return;
    const fromEnd = this.#box.scrollHeight - this.#box.scrollTop;
    for (let removed = 0; removed < excess; removed++) this.#remove(this.#box.firstElementChild);
    this.#scrollTo(this.#box.scrollHeight - fromEnd);
  }

  /** @param {number} top */
  #scrollTo(top) {
    this.#box.scrollTop = top;
    this.#lastTop = this.#box.scrollTop;
  }

  #settle() {
    if (this.#isMoving) {
      this.#keepLast(MOST_ENTRIES);
      this.#scrollTo(this.#box.scrollHeight);
      this.#unseen = 0;
    }
    // If a line has gone and so moved the view up, that was no scroll of the member's. The heights are rounded.
    this.#lastTop = Math.min(this.#lastTop, this.#box.scrollHeight - this.#box.clientHeight - 1);
    if (this.#unseen === 0 && document.activeElement === this.#newLines) this.#box.focus({ preventScroll: true });
    this.#newLines.hidden = this.#unseen === 0;
    this.#newLines.textContent = this.#unseen === 1 ? "1 new line" : `${this.#unseen} new lines`;
  }

  #stopFollowing() {
    if (this.#box.scrollTop > 0) this.#follows = false;
  }

  /** A touch ends at the element where it began, even if that has left the box since. @param {EventTarget} target */
  #onTouchStart(target) {
    if (this.#touched.has(target)) return;
    this.#touched.add(target);
    const listening = new AbortController();
    /** @param {Event} event */
    const onEnd = (event) => {
      if ([.../** @type {TouchEvent} */ (event).touches].some((touch) => touch.target === target)) return;
      listening.abort();
      this.#touched.delete(target);
      this.#settleSoon();
    };
    for (const type of ["touchend", "touchcancel"]) target.addEventListener(type, onEnd, { signal: listening.signal });
  }

  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    const fromEnd = scrollHeight - scrollTop - clientHeight;
    // A view at the end also moves up when a line goes, or when the box grows.
    if (scrollTop < this.#lastTop && fromEnd > 2) this.#follows = false;
    else if (scrollTop > this.#lastTop && fromEnd < 40) this.follow();
    this.#lastTop = scrollTop;
  }
}
