// One member's side of the chat protocol, kept up across lost connections. It knows nothing of the page.

import { Bookmarks } from "./bookmarks.js";
import { Connection } from "./connection.js";
import { MOST_UNANSWERED, Outbox } from "./outbox.js";
import { Roster } from "./roster.js";
import { keyOf, roomToJoin } from "./typed.js";

// The server says nothing of other rooms unless asked.
const REFRESH_MS = 10_000;
const NATS_AWAY = "this server cannot reach NATS, so nothing is delivered until it is back";
const NATS_BACK = "this server has reached NATS again";

/**
 * @typedef {object} Entry
 * @property {"speech" | "action" | "private" | "notice" | "error" | "gap"} kind
 * @property {string} text
 * @property {string} [who]
 * @property {string} [to]
 * @property {string} [quote] A member's own words, at the end of a notice.
 * @property {number} [time] In milliseconds since 1970. By default, now.
 * @property {{ reason: string, typed: string }} [failure] For one of this member's that was not delivered.
 */
/** @typedef {"outside" | "connecting" | "reconnecting" | "online" | "replaced"} Stage */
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
 * @property {() => void} end The member has quit.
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
  isNatsAway = false;
  roster = new Roster();
  bookmarks = new Bookmarks();

  #token = newToken();
  /** When the server says that the session began. */
  #start = "";
  /** How many of its hellos have had no answer. One of those may yet reach the server. */
  #unansweredHellos = 0;
  #outbox = new Outbox();
  #connection;
  #listener;
  #hasCaughtUp = false;
  #refreshTimer = 0;

  /** @param {URL} url @param {Listener} listener */
  constructor(url, listener) {
    this.#listener = listener;
    this.#connection = new Connection(url, {
      open: () => this.#sayHello(),
      receive: (line) => this.#receive(line),
      lose: () => this.#onLoss(),
    });
  }

  /** Whether it has had a welcome, and so has something to keep. @returns {boolean} */
  get hasJoined() {
    return this.takesLines || this.stage === "replaced";
  }

  /** It does so even without a connection. @returns {boolean} */
  get takesLines() {
    return this.stage === "online" || this.stage === "reconnecting";
  }

  /** Where a line that is typed now will be said. @returns {string} */
  get nextRoom() {
    return this.#outbox.lastRoom ?? this.room;
  }

  /** @returns {Saved} */
  toJSON() {
    return { token: this.#token, start: this.#start, name: this.name, room: this.room, outbox: this.#outbox.toJSON() };
  }

  /** Goes on after a reload. @param {Saved} saved @param {import("./bookmarks.js").Saved} [bookmarks] */
  resume({ token, start, name, room, outbox }, bookmarks) {
    this.#token = token;
    this.#start = start;
    this.name = name;
    this.room = room;
    this.bookmarks = new Bookmarks(bookmarks);
    this.#outbox = new Outbox(outbox);
    for (const line of this.#outbox.lines) this.#listener.showWaiting(line);
    this.#disconnect("reconnecting");
    this.#connection.open();
  }

  /** Enters, or comes back, under this name. @param {string} name */
  join(name) {
    this.name = name;
    this.#disconnect(this.hasJoined ? "reconnecting" : "connecting");
    this.#connection.open();
  }

  /** Cuts short the wait for the next attempt. */
  retryNow() {
    this.#connection.retryNow();
  }

  /** Sends the lines, now or after a reconnect. @param {import("./typed.js").Line[]} lines @returns {boolean} */
  send(lines) {
    const added = this.takesLines && this.#outbox.add(lines);
    if (!added) return false;
    for (const line of added) this.#listener.showWaiting(line);
    this.#sendWaiting(true);
    return true;
  }

  #sendWaiting(hasNewLines = false) {
    const lines = this.#hasCaughtUp ? this.#outbox.takeSendable() : [];
    // A long outbox is not saved for each answer. The server knows a line that comes again.
    if (hasNewLines || lines.length > 0 || this.#outbox.lines.length < MOST_UNANSWERED) this.#listener.beforeSending();
    for (const line of lines) {
      const [, list] = /^\/(who|rooms)$/.exec(line.command) ?? [];
      if (list) {
        this.roster.want(list);
        this.#askForLists();
      }
      this.#connection.send(`/send ${line.number} ${list ? "/mark" : this.#sessionForm(line)}`);
      line.sentAfter ??= this.bookmarks.latest;
    }
  }

  /** Two commands have forms that tell a session more. @param {Outgoing} line @returns {string} */
  #sessionForm(line) {
    const room = roomToJoin(line);
    // If the answer to a first /join was lost, the room may have said more since than a newcomer gets.
    const bookmark = room && (this.bookmarks.of(room) ?? line.sentAfter);
    if (bookmark) return `/rejoin ${room} ${bookmark}`;
    return line.command.replace(/^\/history(?=( \d+)?$)/, "/past");
  }

  #sayHello() {
    this.#unansweredHellos++;
    this.#connection.send(`/hello ${this.#token} ${this.name} ${this.room} ${this.bookmarks.forHello(this.room)}`);
  }

  /** @param {Stage} stage The next one. */
  #disconnect(stage) {
    clearTimeout(this.#refreshTimer);
    this.#connection.close();
    this.#hasCaughtUp = false;
    this.#outbox.restart();
    if (this.stage === "online" || stage === "outside") this.isNatsAway = false;
    this.stage = stage;
    this.#listener.update();
  }

  #onLoss() {
    if (this.hasJoined) this.#retry();
    else this.#onRefusal(this.isNatsAway ? "this server cannot reach NATS; try again later" : "the server cannot be reached; try again");
  }

  #retry() {
    this.#disconnect("reconnecting");
    this.#connection.reopen();
  }

  /** @param {string} reason */
  #onRefusal(reason) {
    // The name may be free again before the member has chosen another.
    if (this.hasJoined) this.#retry();
    else this.#disconnect("outside");
    this.#listener.askName(reason);
  }

  #onReplaced() {
    if (this.#unansweredHellos > 0) {
      this.#unansweredHellos--;
      return this.#retry();
    }
    this.#disconnect("replaced");
    // A duplicate of this tab has a copy of them, so sending them later could say them twice.
    for (const { number } of [...this.#outbox.lines]) this.#fail(number, "another tab took over, and may have sent it");
    this.#listener.show({ kind: "notice", text: "disconnected, since this chat is now open in another tab" });
  }

  #end() {
    this.#disconnect("outside");
    this.#listener.end();
  }

  // Always both, so that one list is never taken for the rest of the one before.
  #askForLists() {
    this.#connection.send("/who\n/rooms\n/mark");
    clearTimeout(this.#refreshTimer);
    this.#refreshTimer = setTimeout(() => this.#askForLists(), REFRESH_MS);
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
    if (line === `* ${NATS_AWAY}`) {
      this.isNatsAway = true;
      return this.#listener.update();
    }
    const welcome = /^\* welcome, (\S+): you are in (\S+),/.exec(line);
    if (!welcome) return;
    [, this.name, this.room] = welcome;
    this.#listener.show({ kind: "notice", text: this.hasJoined ? `you are now in ${this.room}` : line.slice(2) });
    this.stage = "online";
    this.isNatsAway = false;
    this.#listener.update();
    this.roster.restartLists();
    this.#askForLists();
  }

  /** @param {number} id @param {number} time @param {number} number Not 0 for its own. @param {string} line */
  #onLine(id, time, number, line) {
    const [, sender, whisper] = /^\[(\S+)\] (.*)$/s.exec(line) ?? [];
    if (sender) {
      if (this.bookmarks.notePrivateLine(id)) this.#listener.show({ kind: "private", who: sender, to: this.name, text: whisper, time });
      return;
    }
    this.bookmarks.noteRoomLine(this.room, id);
    const [, who, text] = /^<(\S+)> (.*)$/s.exec(line) ?? /^~ (\S+) (.*)$/s.exec(line) ?? [];
    if (who) this.#listener.show({ kind: line.startsWith("<") ? "speech" : "action", who, text, time });
    if (number && this.#settle(number)) this.#sendWaiting();
  }

  /** @param {string} control */
  #onControl(control) {
    const [, word, argument, rest] = /^(\S+) ?(\S*) ?(.*)$/s.exec(control) ?? [];
    if (word === "session") this.#onSession(argument, Number(rest));
    else if (word === "replaced") this.#onReplaced();
    else if (word === "gap") this.#onGap();
    else if (word === "past") this.#onPast(Number(argument) * 1000, rest);
    else if (word === "at") this.#onMark(Number(argument));
    else if (word === "ok") this.#onTaken(Number(argument));
    else if (word === "refused") this.#onRefused(Number(argument), rest);
    if (this.hasJoined) this.#sendWaiting();
  }

  /** @param {string} start @param {number} highest */
  #onSession(start, highest) {
    this.#unansweredHellos--;
    if (start !== this.#start) {
      this.bookmarks.noteRestart();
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

  #onGap() {
    // A server that has lost its state cannot know whether anything was said.
    const isInDoubt = this.bookmarks.isFromBeforeRestart(this.room);
    const text = isInDoubt ? "the server lost its state, so lines may be missing here" : "some lines from here are no longer kept";
    this.#listener.show({ kind: "gap", text });
  }

  /** @param {number} time @param {string} line */
  #onPast(time, line) {
    const [, text, quote] = /^(<\S+> |~ \S+ )(.*)$/s.exec(line) ?? [];
    if (text) this.#listener.show({ kind: "notice", text, quote, time });
  }

  /** @param {number} id */
  #onMark(id) {
    this.bookmarks.noteMark(this.room, id);
    this.#hasCaughtUp = true;
    // Most marks are only signs of life.
    if (!this.roster.isListing) return;
    this.roster.endLists();
    this.#listener.update();
  }

  /** @param {number} number */
  #onTaken(number) {
    const says = this.#settle(number)?.says;
    // One to itself comes as any private line does.
    if (says && keyOf(says.to ?? "") !== keyOf(this.name)) this.#listener.show({ ...says, who: this.name });
  }

  /** @param {number} number @param {string} reason */
  #onRefused(number, reason) {
    const stranded = this.#outbox.dependingOn(number);
    this.#fail(number, reason);
    for (const line of stranded) this.#fail(line.number, "the /join before it failed");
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
    let part;
    if ((part = /^you are now known as (\S+)$/.exec(notice))) {
      this.roster.rename(this.name, part[1]);
      this.name = part[1];
    } else if ((part = /^you are now in (\S+)$/.exec(notice))) {
      this.room = part[1];
      this.#askForLists();
    } else if (notice === NATS_AWAY || notice === NATS_BACK) {
      this.isNatsAway = notice === NATS_AWAY;
    } else if (notice === "the server is shutting down") {
      this.bookmarks.noteShutdown();
    }
    if (this.roster.note(notice)) this.#listener.show({ kind: "notice", text: notice });
    this.#listener.update();
  }
}
