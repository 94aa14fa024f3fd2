// One member's side of the chat protocol, kept up across lost connections. It knows nothing of the page.

import { Outbox } from "./outbox.js";

const FIRST_DELAY_MS = 500;
const LONGEST_DELAY_MS = 10_000;
// The server says nothing of other rooms unless asked. Its answer also shows that the connection is alive.
const REFRESH_MS = 10_000;
// A connection that is silent for this long after a question is taken for lost.
const ANSWER_MS = 6000;

/**
 * @typedef {object} Entry
 * @property {"speech" | "action" | "private" | "notice" | "error" | "gap"} kind
 * @property {string} text
 * @property {string} [who]
 * @property {string} [to]
 * @property {number} [time] In milliseconds since 1970. By default, now.
 * @property {{ reason: string, typed: string }} [failure] For one of this member's that was not delivered.
 */
/** @typedef {"outside" | "connecting" | "reconnecting" | "online"} Stage */
/** @typedef {import("./outbox.js").Outgoing} Outgoing */
/** @typedef {{ token: string, start: string, name: string, room: string, outbox: import("./outbox.js").Saved }} Saved */
/**
 * @typedef {object} Listener
 * @property {(entry: Entry) => void} show There is something for the log.
 * @property {(line: Outgoing) => void} showWaiting
 * @property {(line: Outgoing) => void} removeWaiting
 * @property {() => void} beforeSending The outbox has changed, and must be saved now.
 * @property {() => void} update The stage, the name, the room or a list has changed.
 * @property {(reason: string) => void} askName
 * @property {() => void} end The member has quit, or gone on in another tab.
 */

/** @returns {string} */
function newToken() {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(16).padStart(8, "0")).join("");
}

export class Session {
  /** @type {Stage} */
  stage = "outside";
  name = "";
  room = "lobby";
  /** It has every line up to this id. @type {number | null} */
  latest = null;
  /** @type {Set<string>} */
  members = new Set();
  /** @type {Map<string, number>} */
  rooms = new Map();
  /** Those two are only partly there, until the mark that is asked for after them. */
  isListing = false;

  #token = newToken();
  /** When the server says that the session began. */
  #start = "";
  /** How many of its hellos have had no answer. One of those may yet reach the server. */
  #unansweredHellos = 0;
  #outbox = new Outbox();
  /** @type {WebSocket | undefined} */
  #socket;
  #url;
  #listener;
  #hasCaughtUp = false;
  #failures = 0;
  /** For the next attempt, or the next refresh. */
  #timer = 0;
  #answerTimer = 0;
  /** The list that the last line belonged to. A long one takes several. */
  #listing = "";
  /** The lists that the member asked for, which are shown as well as noted. @type {Set<string>} */
  #wanted = new Set();
  #showsListing = false;

  /** @param {URL} url @param {Listener} listener */
  constructor(url, listener) {
    this.#url = url;
    this.#listener = listener;
  }

  /** Whether it has had a welcome, and so takes lines even without a connection. @returns {boolean} */
  get hasJoined() {
    return this.stage === "online" || this.stage === "reconnecting";
  }

  /** @returns {Saved} */
  toJSON() {
    return { token: this.#token, start: this.#start, name: this.name, room: this.room, outbox: this.#outbox.toJSON() };
  }

  /** Goes on after a reload. @param {Saved} saved @param {number | null} latest */
  resume({ token, start, name, room, outbox }, latest) {
    this.#token = token;
    this.#start = start;
    this.name = name;
    this.room = room;
    this.latest = latest;
    this.#outbox = new Outbox(outbox);
    for (const line of this.#outbox.lines) this.#listener.showWaiting(line);
    this.#setStage("reconnecting");
    this.#connect();
  }

  /** Enters, or comes back, under this name. @param {string} name */
  join(name) {
    this.name = name;
    this.#failures = 0;
    if (!this.hasJoined) this.#setStage("connecting");
    this.#connect();
  }

  /** Cuts short the wait for the next attempt. */
  retryNow() {
    if (this.stage === "reconnecting" && !this.#socket) this.#connect();
  }

  /** Sends the lines, now or after a reconnect. @param {import("./typed.js").Line[]} lines @returns {boolean} */
  send(lines) {
    const added = this.hasJoined && this.#outbox.add(lines);
    if (!added) return false;
    for (const line of added) this.#listener.showWaiting(line);
    this.#sendWaiting();
    return true;
  }

  #sendWaiting() {
    const lines = this.#hasCaughtUp ? this.#outbox.takeSendable() : [];
    this.#listener.beforeSending();
    for (const { number, command } of lines) {
      const [, list] = /^\s*\/(who|rooms)\s*$/i.exec(command) ?? [];
      if (list) {
        this.#wanted.add(list.toLowerCase());
        this.#askForLists();
      }
      this.#ask(`/send ${number} ${list ? "/mark" : command}`);
    }
  }

  /** @param {Stage} stage */
  #setStage(stage) {
    this.stage = stage;
    this.#listener.update();
  }

  /** @param {string} lines */
  #ask(lines) {
    this.#socket?.send(lines);
    this.#expectAnswer();
  }

  // A slow network gets longer with each failure.
  #expectAnswer() {
    this.#answerTimer ||= setTimeout(() => this.#onLoss(), ANSWER_MS * Math.min(1 + this.#failures, 5));
  }

  #connect() {
    this.#disconnect();
    const socket = new WebSocket(this.#url);
    this.#socket = socket;
    socket.onopen = () => {
      this.#unansweredHellos++;
      this.#ask(`/hello ${this.#token} ${this.name} ${this.room} ${this.latest ?? ""}`);
    };
    socket.onclose = () => this.#onLoss();
    socket.onmessage = (/** @type {MessageEvent<string>} */ event) => {
      clearTimeout(this.#answerTimer);
      this.#answerTimer = 0;
      this.#receive(event.data);
      if (this.#socket === socket && (!this.#hasCaughtUp || this.#outbox.lines.length > 0)) this.#expectAnswer();
    };
    this.#expectAnswer();
  }

  #disconnect() {
    clearTimeout(this.#timer);
    clearTimeout(this.#answerTimer);
    this.#answerTimer = 0;
    if (this.#socket) {
      this.#socket.onopen = this.#socket.onclose = this.#socket.onmessage = null;
      this.#socket.close();
    }
    this.#socket = undefined;
    this.#hasCaughtUp = false;
    this.#outbox.restart();
  }

  #onLoss() {
    if (this.hasJoined) this.#retry();
    else this.#onRefusal("the server cannot be reached; try again");
  }

  #retry() {
    this.#disconnect();
    // With jitter, so that a server that restarts does not get everyone back at once.
    const longest = Math.min(FIRST_DELAY_MS * 2 ** this.#failures++, LONGEST_DELAY_MS);
    this.#timer = setTimeout(() => this.#connect(), longest * (1 - Math.random() / 2));
    this.#setStage("reconnecting");
  }

  /** @param {string} reason */
  #onRefusal(reason) {
    // The name may be free again before the member has chosen another.
    if (this.hasJoined) {
      this.#retry();
    } else {
      this.#disconnect();
      this.#setStage("outside");
    }
    this.#listener.askName(reason);
  }

  #end() {
    this.#disconnect();
    this.stage = "outside";
    this.#listener.end();
  }

  #refreshLater() {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#failures = 0;
      this.#askForLists();
    }, REFRESH_MS);
  }

  // Always both, so that one list is never taken for the rest of the one before.
  #askForLists() {
    this.#ask("/who\n/rooms\n/mark");
    this.#refreshLater();
  }

  // A name has no spaces, so no name can make one kind of line look like another.
  /** @param {string} line */
  #receive(line) {
    const [, id, seconds, number, said] = /^#(\d+) (\d+) (\d+) (.*)$/s.exec(line) ?? [];
    const text = line.slice(2);
    if (id) this.#onLine(Number(id), Number(seconds) * 1000, Number(number), said);
    else if (line.startsWith("= ")) this.#onControl(text);
    else if (this.stage !== "online") this.#receiveBeforeWelcome(line);
    else if (line.startsWith("! ")) this.#listener.show({ kind: "error", text });
    else if (line === "* goodbye") this.#end();
    else this.#onNotice(text);
  }

  /** @param {string} line */
  #receiveBeforeWelcome(line) {
    if (line.startsWith("! ")) {
      this.#unansweredHellos--;
      return this.#onRefusal(line.slice(2));
    }
    const welcome = /^\* welcome, (\S+): you are in (\S+),/.exec(line);
    if (!welcome) return;
    this.#listing = "";
    [, this.name, this.room] = welcome;
    this.#listener.show({ kind: "notice", text: this.hasJoined ? `you are now in ${this.room}` : line.slice(2) });
    this.#setStage("online");
    this.#askForLists();
  }

  /** @param {number} id @param {number} time @param {number} number Not 0 for its own. @param {string} line */
  #onLine(id, time, number, line) {
    this.latest = Math.max(id, this.latest ?? 0);
    let part;
    if ((part = /^<(\S+)> (.*)$/s.exec(line))) this.#listener.show({ kind: "speech", who: part[1], text: part[2], time });
    else if ((part = /^~ (\S+) (.*)$/s.exec(line))) this.#listener.show({ kind: "action", who: part[1], text: part[2], time });
    else if ((part = /^\[(\S+)\] (.*)$/s.exec(line))) {
      this.#listener.show({ kind: "private", who: part[1], to: this.name, text: part[2], time });
    }
    if (number && this.#settle(number)) this.#sendWaiting();
  }

  /** @param {string} control */
  #onControl(control) {
    const [, word, argument, rest] = /^(\S+) ?(\S*) ?(.*)$/s.exec(control) ?? [];
    if (word === "session") {
      this.#onSession(argument, Number(rest));
    } else if (word === "replaced" && this.#unansweredHellos > 0) {
      this.#unansweredHellos--;
      this.#retry();
    } else if (word === "replaced") {
      this.#end();
    } else if (word === "gap") {
      this.#listener.show({ kind: "gap", text: "some lines from here are no longer kept" });
    } else if (word === "at") {
      this.latest = Number(argument);
      this.#hasCaughtUp = true;
      this.isListing = false;
      this.#listener.update();
    } else if (word === "ok") {
      const says = this.#settle(Number(argument))?.says;
      if (says) this.#listener.show({ ...says, who: this.name });
    } else if (word === "refused") {
      this.#fail(Number(argument), rest);
    }
    if (this.hasJoined) this.#sendWaiting();
  }

  /** @param {string} start @param {number} highest */
  #onSession(start, highest) {
    this.#unansweredHellos--;
    if (start !== this.#start) {
      // The server has restarted, and cannot tell which of these it has said.
      for (const { number } of this.#outbox.lines.filter(({ wasSent, says }) => wasSent && says)) {
        this.#fail(number, "the server lost its state, so this may not have arrived");
      }
    }
    this.#start = start;
    const renumbered = this.#outbox.skipPast(highest);
    for (const { number } of renumbered) this.#settle(number);
    this.send(renumbered);
  }

  /** @param {number} number @returns {Outgoing | undefined} */
  #settle(number) {
    const line = this.#outbox.remove(number);
    if (line) this.#listener.removeWaiting(line);
    return line;
  }

  /** @param {number} number @param {string} reason */
  #fail(number, reason) {
    const line = this.#settle(number);
    if (!line) return;
    const failure = { reason, typed: line.typed };
    this.#listener.show(line.says ? { ...line.says, who: this.name, failure } : { kind: "error", text: line.typed, failure });
  }

  /** @param {string} notice */
  #onNotice(notice) {
    this.#note(notice);
    const isListing = /^(members of \S+|rooms): /.test(notice);
    if (!isListing || this.#showsListing) this.#listener.show({ kind: "notice", text: notice });
    this.#listener.update();
  }

  /** @param {string} notice */
  #note(notice) {
    let part;
    if ((part = /^(\S+) joined$/.exec(notice))) this.members.add(part[1]);
    else if ((part = /^(\S+) left$/.exec(notice))) this.members.delete(part[1]);
    else if ((part = /^(\S+) is now known as (\S+)$/.exec(notice))) this.#rename(part[1], part[2]);
    else if ((part = /^you are now known as (\S+)$/.exec(notice))) {
      this.#rename(this.name, part[1]);
      this.name = part[1];
    } else if ((part = /^you are now in (\S+)$/.exec(notice))) {
      this.room = part[1];
      this.#askForLists();
    } else if ((part = /^members of \S+: (.*)$/.exec(notice))) {
      this.#continueList("who", this.members);
      for (const name of part[1].split(", ")) this.members.add(name);
    } else if ((part = /^rooms: (.*)$/.exec(notice))) {
      this.#continueList("rooms", this.rooms);
      for (const [, room, size] of part[1].matchAll(/(\S+) \((\d+)\)(?:, |$)/g)) this.rooms.set(room, Number(size));
    }
  }

  // Other lines can come between those of a long list.
  /** @param {string} list @param {{ clear(): void }} items */
  #continueList(list, items) {
    if (list === this.#listing) return;
    this.#listing = list;
    this.isListing = true;
    items.clear();
    this.#showsListing = this.#wanted.delete(list);
  }

  /** @param {string} before @param {string} after */
  #rename(before, after) {
    this.members.delete(before);
    this.members.add(after);
  }
}
