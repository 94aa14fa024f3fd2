// The time beside a line, with its day unless that is today.

import { make } from "./dom.js";

const HOUR = /** @type {const} */ ({ hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const todayFormat = new Intl.DateTimeFormat([], HOUR);
const thisYearFormat = new Intl.DateTimeFormat([], { ...HOUR, month: "short", day: "numeric" });
const fullFormat = new Intl.DateTimeFormat([], { ...HOUR, year: "numeric", month: "short", day: "numeric" });

/** @param {number} time In milliseconds since 1970. @returns {HTMLElement} */
export function stamp(time) {
  const then = new Date(time);
  const now = new Date();
  let format = fullFormat;
  if (then.toDateString() === now.toDateString()) format = todayFormat;
  else if (then.getFullYear() === now.getFullYear()) format = thisYearFormat;
  const element = make("time", format.format(time));
  element.title = fullFormat.format(time);
  return element;
}

/** @param {() => void} act Called within a minute of midnight, or of waking up on another day. */
export function onNewDay(act) {
  let day = new Date().toDateString();
  setInterval(() => {
    const before = day;
    day = new Date().toDateString();
    if (day !== before) act();
  }, 60_000);
}
