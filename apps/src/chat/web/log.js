// The conversation: its lines, those that wait at its end, and whether the view follows it.

import { make, onceAFrame } from "./dom.js";
import { nameTag, sentence, speech } from "./text.js";

const MOST_ENTRIES = 1000;
// While the member reads further up, nothing there goes until there are this many.
const MOST_WHILE_READING = 5000;

/** @typedef {import("./session.js").Entry} Entry */

const hourFormat = new Intl.DateTimeFormat([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const dateFormat = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });

/** @param {Entry} entry @returns {HTMLElement} */
function draw({ kind, who, to, text, time }) {
  const stamp = make("time", hourFormat.format(time));
  stamp.title = dateFormat.format(time);
  const body = make("span");
  if (who) body.append(nameTag(who), " ");
  if (to) body.append("→ ", nameTag(to), " ");
  body.append(...(who ? [speech(text)] : sentence(text)));
  const line = make("p", stamp, body);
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
  #isTouched = false;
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
    for (const type of /** @type {const} */ (["touchstart", "touchend", "touchcancel"])) {
      box.addEventListener(type, (event) => this.#onTouch(event.touches.length > 0), { passive: true });
    }
    newLines.addEventListener("click", () => this.follow());
    new ResizeObserver(this.#settleSoon).observe(box);
  }

  /** @returns {Entry[]} */
  get entries() {
    return this.#entries.slice(-MOST_ENTRIES);
  }

  /** @param {Entry} entry */
  add(entry) {
    entry.time ??= Date.now();
    const line = draw(entry);
    if (entry.failure) this.#markFailed(line, entry.failure);
    this.#box.insertBefore(line, this.#waiting.values().next().value ?? null);
    this.#entries.push(entry);
    if (!this.#follows && entry.who) this.#unseen++;
    // A hidden tab has no frames.
    if (this.#entries.length > MOST_WHILE_READING) this.#keepLast(MOST_WHILE_READING - MOST_ENTRIES);
    this.#settleSoon();
  }

  /** @param {number} number @param {Entry} entry */
  addWaiting(number, entry) {
    const line = draw({ ...entry, time: Date.now() });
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

  /** @param {HTMLElement} line @param {{ reason: string, typed: string }} failure */
  #markFailed(line, { reason, typed }) {
    const button = make("button", "Edit");
    button.onclick = () => this.#edit(typed);
    line.classList.add("failed");
    line.append(make("small", ...sentence(`not sent: ${reason} `), button));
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
    if (this.#follows && !this.#isTouched) {
      this.#keepLast(MOST_ENTRIES);
      this.#scrollTo(this.#box.scrollHeight);
    }
    if (this.#follows) this.#unseen = 0;
    if (this.#unseen === 0 && document.activeElement === this.#newLines) this.#box.focus({ preventScroll: true });
    this.#newLines.hidden = this.#unseen === 0;
    this.#newLines.textContent = this.#unseen === 1 ? "1 new line" : `${this.#unseen} new lines`;
  }

  #stopFollowing() {
    if (this.#box.scrollTop > 0) this.#follows = false;
  }

  /** @param {boolean} isTouched */
  #onTouch(isTouched) {
    this.#isTouched = isTouched;
    this.#settleSoon();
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
