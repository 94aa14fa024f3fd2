// The page: it joins the session to the log, the lists and the forms, and keeps them for a reload.

import { find, make, onceAFrame, onSubmit } from "./dom.js";
import { Door } from "./door.js";
import { List } from "./lists.js";
import { Log } from "./log.js";
import { showMenu } from "./menu.js";
import { Session } from "./session.js";
import * as storage from "./storage.js";
import { nameTag } from "./text.js";
import { isInDraft, parseTyped, withLine } from "./typed.js";

const SAVE_MS = 1000;

const status = find("status", HTMLElement);
const heading = find("room", HTMLElement);
const logBox = find("log", HTMLElement);
const takeBack = find("take-back", HTMLElement);
const text = find("text", HTMLTextAreaElement);
const roomInput = find("room-name", HTMLInputElement);

const door = new Door((name) => {
  if (session.stage === "online" && name === session.name) update();
  else session.join(name);
});
const log = new Log(logBox, find("new-lines", HTMLElement), edit);
const rooms = new List(find("rooms", HTMLElement), (room) => make("bdi", room), (room) => {
  showMenu(false);
  if (room !== session.nextRoom) send(`/join ${room}`);
});
const members = new List(find("members", HTMLElement), nameTag, (member) => {
  showMenu(false);
  setDraft(`/msg ${member} ${text.value.replace(/^\/msg \S+ /, "")}`);
  text.focus();
});

const url = new URL("chat", location.href);
url.protocol = url.protocol.replace("http", "ws");
const drawSoon = onceAFrame(draw);
let saveTimer = 0;
/** What was last submitted as a room's name. It is given back if the server refuses it. */
let askedRoom = "";
/** The failed lines that the draft was made from. @type {Set<string>} */
const edited = new Set();
let session = newSession();

/** @returns {Session} */
function newSession() {
  return new Session(url, {
    show(entry) {
      log.add(entry);
      if (entry.failure?.typed === `/join ${askedRoom}`) roomInput.value ||= askedRoom;
      saveSoon();
    },
    showWaiting({ number, says, typed }) {
      log.addWaiting(number, says ? { ...says, who: session.name } : { kind: "notice", text: typed });
      labelWaiting();
    },
    removeWaiting: ({ number }) => log.removeWaiting(number),
    beforeSending: saveSession,
    update,
    askName: (reason) => door.ask(reason, session.name),
    end,
  });
}

function labelWaiting() {
  log.labelWaiting(session.stage === "online" && !session.isNatsAway ? "sending…" : "not delivered yet");
}

function update() {
  find("send", HTMLButtonElement).disabled = !session.takesLines;
  takeBack.hidden = session.stage !== "replaced";
  if (session.stage === "online") door.admit(session.name, text, logBox);
  saveSoon();
  drawSoon();
}

/** @returns {string} */
function statusWords() {
  if (session.isNatsAway) return "NATS is away";
  const words = { outside: "not joined", connecting: "connecting…", reconnecting: "reconnecting…", replaced: "in another tab" };
  return session.stage === "online" ? session.name : words[session.stage];
}

function draw() {
  const { stage, name, room, roster } = session;
  const words = statusWords();
  // A screen reader speaks it at each change.
  if (status.textContent !== words) status.replaceChildren(make("bdi", words));
  status.className = session.isNatsAway ? "stalled" : stage;
  heading.textContent = room;
  heading.title = room;
  document.title = stage === "online" ? `${room} · maypole chat` : "maypole chat";
  labelWaiting();
  if (roster.isListing) return;
  const sizes = stage === "online" ? new Map(roster.rooms).set(room, roster.members.size) : roster.rooms;
  rooms.show(new Map([...sizes].map(([other, size]) => [other, String(size)])), room);
  members.show(new Map([...roster.members].map((member) => [member, member === name ? "you" : ""])));
}

function saveSession() {
  if (!session.hasJoined || storage.save("session", session)) return;
  // The outbox matters more. An older copy would have its numbers used twice.
  storage.remove("log");
  if (!storage.save("session", session)) storage.remove("session");
}

function saveAll() {
  clearTimeout(saveTimer);
  saveTimer = 0;
  storage.save("draft", text.value);
  if (!session.hasJoined) return;
  saveSession();
  const rest = { ...session.bookmarks.toJSON(), place: log.place };
  let entries = log.entries;
  while (!storage.save("log", { ...rest, entries }) && entries.length > 0) {
    entries = entries.slice(Math.ceil(entries.length / 2));
  }
}

function saveSoon() {
  saveTimer ||= setTimeout(saveAll, SAVE_MS);
}

// Whoever uses the tab next must find nothing of this member's.
function end() {
  const { name } = session;
  session = newSession();
  log.clear();
  setDraft("");
  storage.remove("session");
  storage.remove("log");
  update();
  door.ask("", name);
}

/** Returns whether it has been taken. If not, the log says why. @param {string} typed @returns {boolean} */
function send(typed) {
  log.follow();
  const lines = parseTyped(typed);
  if (typeof lines === "string") return holdBack(lines);
  if (session.stage === "replaced") return holdBack("not sent: this chat is open in another tab");
  if (!session.send(lines)) return holdBack("not sent: too many lines would be waiting");
  for (const line of lines) log.removeFailed(line.typed);
  return true;
}

/** @param {string} hint @returns {false} */
function holdBack(hint) {
  log.add({ kind: "error", text: hint });
  return false;
}

function sendDraft() {
  if (!send(text.value)) return;
  for (const typed of edited) log.removeFailed(typed);
  setDraft("");
}

/** @param {string} typed A failed line. */
function edit(typed) {
  text.focus();
  if (isInDraft(text.value, typed)) return;
  const draft = withLine(text.value, typed);
  if (draft === undefined) return void holdBack("send or clear what you have typed, and then edit this line");
  setDraft(draft);
  edited.add(typed);
}

/** @param {string} draft */
function setDraft(draft) {
  text.value = draft;
  onDraftChange();
}

function onDraftChange() {
  if (!text.value) edited.clear();
  text.rows = Math.min(text.value.split("\n").length, 6);
  saveSoon();
}

onSubmit("composer", sendDraft);
onSubmit("new-room", () => {
  askedRoom = roomInput.value.trim();
  if (!send(`/join ${askedRoom}`)) return;
  roomInput.value = "";
  showMenu(false);
  text.focus();
});
text.addEventListener("input", onDraftChange);
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  // An Enter that is held down may have begun in the dialog.
  if (!event.repeat) text.form?.requestSubmit();
});
takeBack.addEventListener("click", () => {
  session.join(session.name);
  text.focus();
});
addEventListener("online", () => session.retryNow());
addEventListener("pagehide", saveAll);
document.addEventListener("visibilitychange", () => (document.hidden ? saveAll() : session.retryNow()));

/** @type {import("./session.js").Saved | null} */
const savedSession = storage.load("session");
/** @type {import("./bookmarks.js").Saved & { entries: import("./session.js").Entry[], place?: import("./log.js").Place } | null} */
const savedLog = storage.load("log");
setDraft(storage.load("draft") ?? "");
if (savedSession) {
  for (const entry of savedLog?.entries ?? []) log.add(entry);
  session.resume(savedSession, savedLog ?? undefined);
  if (savedLog?.place) log.returnTo(savedLog.place);
  text.focus();
} else {
  door.ask("", "");
}
draw();
