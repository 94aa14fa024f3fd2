// How far the member has read in each room, so that it gets each line once when it comes back there.

import { keyOf } from "./typed.js";

const MOST_ROOMS = 1000;
/** After a longer time, a server may have started and stopped again, with lines of its own. */
const LONGEST_RESTART_MS = 30_000;

/** @typedef {{ latest?: number | null, rooms?: [string, number][], shutdownAt?: number | null, restart?: number }} Saved */

export class Bookmarks {
  /** The highest id that it has seen. It has every private line up to there. @type {number | null} */
  #latest;
  /** It has each room's lines up to these ids. The room that it left longest ago is first. @type {Map<string, number>} */
  #rooms;
  /** When the server that gave those ids stopped, with no more lines for the present room. @type {number | null} */
  #shutdownAt;
  /** The ids up to this one are from a server that has lost its state since. */
  #restart;

  /** @param {Saved} saved */
  constructor({ latest = null, rooms = [], shutdownAt = null, restart = 0 } = {}) {
    this.#latest = latest;
    this.#rooms = new Map(rooms);
    this.#shutdownAt = shutdownAt;
    this.#restart = restart;
  }

  /** @returns {Saved} */
  toJSON() {
    return { latest: this.#latest, rooms: [...this.#rooms], shutdownAt: this.#shutdownAt, restart: this.#restart };
  }

  get latest() {
    return this.#latest;
  }

  /** @param {string} room @returns {number | undefined} */
  of(room) {
    return this.#rooms.get(keyOf(room));
  }

  /** The last word of a hello. @param {string} room @returns {string} */
  forHello(room) {
    const id = this.of(room) ?? this.#latest;
    if (id === null) return "";
    const isSoon = this.#shutdownAt !== null && Date.now() - this.#shutdownAt < LONGEST_RESTART_MS;
    return isSoon ? `+${id}` : String(id);
  }

  /** @param {string} room @param {number} id */
  noteRoomLine(room, id) {
    const key = keyOf(room);
    this.#rooms.delete(key);
    this.#rooms.set(key, id);
    if (this.#rooms.size > MOST_ROOMS) this.#rooms.delete([...this.#rooms.keys()][0]);
    this.#latest = Math.max(id, this.#latest ?? 0);
    this.#shutdownAt = null;
  }

  /** A hello for a room that is behind also brings private lines again. @param {number} id @returns {boolean} Whether it is new. */
  notePrivateLine(id) {
    if (id <= (this.#latest ?? 0)) return false;
    this.#latest = id;
    return true;
  }

  /** It has every line up to `id`, which is lower than before if the server's clock was set back. @param {string} room @param {number} id */
  noteMark(room, id) {
    this.noteRoomLine(room, id);
    this.#latest = id;
  }

  /** @param {string} room @returns {boolean} */
  isFromBeforeRestart(room) {
    return (this.of(room) ?? Infinity) <= this.#restart;
  }

  noteRestart() {
    this.#restart = this.#latest ?? 0;
  }

  noteShutdown() {
    this.#shutdownAt = Date.now();
  }
}
