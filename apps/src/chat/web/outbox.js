// The lines that the server has not taken yet. Each has a number, by which the server knows one that is sent again.

import { roomToJoin } from "./typed.js";

const MOST_WAITING = 1000;
// The server remembers twice as many.
export const MOST_UNANSWERED = 32;

/** @typedef {import("./typed.js").Line & { number: number, wasSent: boolean, sentAfter?: number | null }} Outgoing */
/** @typedef {{ nextNumber: number, lines: Outgoing[] }} Saved */

/** @param {Outgoing} line @returns {boolean} */
function isJoin(line) {
  return roomToJoin(line) !== undefined;
}

export class Outbox {
  /** @type {Saved} */
  #state;
  /** The highest number that this connection has carried. */
  #sent = 0;

  /** @param {Saved} saved */
  constructor(saved = { nextNumber: 1, lines: [] }) {
    this.#state = saved;
  }

  /** @returns {Saved} */
  toJSON() {
    return this.#state;
  }

  /** @returns {readonly Outgoing[]} */
  get lines() {
    return this.#state.lines;
  }

  /** That of the last /join, if one waits. @returns {string | undefined} */
  get lastRoom() {
    return this.lines.map(roomToJoin).filter((room) => room !== undefined).at(-1);
  }

  /** Returns null if there is no room for all. @param {import("./typed.js").Line[]} lines @returns {Outgoing[] | null} */
  add(lines) {
    if (this.lines.length + lines.length > MOST_WAITING) return null;
    const added = lines.map((line) => ({ ...line, number: this.#state.nextNumber++, wasSent: false }));
    this.#state.lines.push(...added);
    return added;
  }

  /**
   * A copy of this tab may have used numbers since this one was saved.
   * @param {number} highest The highest that the server has taken.
   * @returns {Outgoing[]} The lines that are to be added again, with new numbers.
   */
  skipPast(highest) {
    this.#state.nextNumber = Math.max(this.#state.nextNumber, highest + 1);
    const unsent = this.lines.filter(({ wasSent }) => !wasSent);
    return unsent.some(({ number }) => number <= highest) ? unsent : [];
  }

  /** All are to be sent again. */
  restart() {
    this.#sent = 0;
  }

  /** Those that may go now, which then count as sent. @returns {Outgoing[]} */
  takeSendable() {
    const first = this.lines.slice(0, MOST_UNANSWERED);
    // A long paste goes in batches, since all of it is saved for each.
    if (this.lines.length > MOST_UNANSWERED && first[MOST_UNANSWERED / 2].number <= this.#sent) return [];
    // If a /join is refused, the lines behind it would be said in the old room.
    const join = first.findIndex(isJoin);
    const sendable = first.slice(0, join < 0 ? undefined : join + 1).filter(({ number }) => number > this.#sent);
    for (const line of sendable) {
      line.wasSent = true;
      this.#sent = line.number;
    }
    return sendable;
  }

  /** If that line is a /join, those that are to be said in its room. @param {number} number @returns {Outgoing[]} */
  dependingOn(number) {
    const place = this.lines.findIndex((line) => line.number === number && isJoin(line));
    if (place < 0) return [];
    const behind = this.lines.slice(place + 1);
    const nextJoin = behind.findIndex(isJoin);
    return behind.slice(0, nextJoin < 0 ? undefined : nextJoin).filter(({ says }) => says && !says.to);
  }

  /** @param {number} number @returns {Outgoing | undefined} */
  remove(number) {
    const place = this.lines.findIndex((line) => line.number === number);
    return place < 0 ? undefined : this.#state.lines.splice(place, 1)[0];
  }
}
