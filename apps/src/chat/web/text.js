// What members wrote, as nodes. It reaches the page only as text, and as the addresses of http and https links.

import { make } from "./dom.js";

// Quotation marks end one, and so does the punctuation of scripts that use no spaces.
const WEB_ADDRESS = /\bhttps?:\/\/[^\s<>"`“”„«»‹›，。！？；：、（）「」『』【】《》]+/giu;
/** @type {Record<string, string>} */
const OPENERS = { ")": "(", "]": "[", "}": "{" };

/** Each name has its own colour. @param {string} name @returns {HTMLElement} */
export function nameTag(name) {
  const tag = make("bdi", name);
  const hue = [...name].reduce((sum, letter) => (sum * 47 + (letter.codePointAt(0) ?? 0)) % 359, 0);
  tag.className = "name";
  tag.style.setProperty("--hue", String(hue));
  return tag;
}

/** Without the punctuation of the sentence around it. @param {string} address @returns {string} */
function trimAddress(address) {
  /** @param {string} character @returns {number} */
  const count = (character) => address.split(character).length - 1;
  const unmatched = new Map(Object.entries(OPENERS).map(([closer, opener]) => [closer, count(closer) - count(opener)]));
  let end = address.length;
  for (; ; end--) {
    const last = address[end - 1];
    const excess = unmatched.get(last) ?? 0;
    if (excess > 0) unmatched.set(last, excess - 1);
    else if (!".,;:!?'‘’…".includes(last)) return address.slice(0, end);
  }
}

/** @param {string} address @returns {HTMLAnchorElement | null} */
function link(address) {
  const anchor = document.createElement("a");
  anchor.href = address;
  // A name before the host can make one site look like another.
  if (!anchor.host || anchor.username || anchor.password) return null;
  anchor.append(address);
  anchor.target = "_blank";
  anchor.rel = "noopener noreferrer nofollow";
  anchor.dir = "ltr";
  return anchor;
}

/** A member's own words, in their own direction. @param {string} text @returns {HTMLElement} */
export function speech(text) {
  const result = make("bdi");
  let done = 0;
  for (const match of text.matchAll(WEB_ADDRESS)) {
    const address = trimAddress(match[0]);
    const anchor = link(address);
    if (!anchor) continue;
    result.append(text.slice(done, match.index), anchor);
    done = match.index + address.length;
  }
  result.append(text.slice(done));
  return result;
}

/**
 * The server's English, with names in it. Each word that may be written from right to left is set apart, so that the
 * sentence keeps its order.
 * @param {string} text
 * @returns {(Node | string)[]}
 */
export function sentence(text) {
  return text.split(/([,:;]?(?: |$))/).map((part) => (/[^ -~]/.test(part) ? make("bdi", part) : part));
}
