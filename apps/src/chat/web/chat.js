// The page: it joins the session to the log, the lists and the forms, and keeps them for a reload.

import { find, make, onceAFrame } from "./dom.js";
import { List } from "./lists.js";
import { Log } from "./log.js";
import { Session } from "./session.js";
import * as storage from "./storage.js";
import { nameTag, sentence } from "./text.js";
import { parseTyped } from "./typed.js";

const SAVE_MS = 1000;

const status = find("status", HTMLElement);
const menu = find("menu", HTMLElement);
const sidebar = find("sidebar", HTMLElement);
const refusal = find("refusal", HTMLElement);
const text = find("text", HTMLTextAreaElement);
const nameInput = find("name", HTMLInputElement);
const roomInput = find("room-name", HTMLInputElement);
const door = find("door", HTMLDialogElement);

const log = new Log(find("log", HTMLElement), find("new-lines", HTMLElement), (typed) => {
  setDraft(text.value ? `${text.value}\n${typed}` : typed);
  text.focus();
});
const rooms = new List(find("rooms", HTMLElement), (room) => make("bdi", room), (room) => {
  showMenu(false);
  if (room !== session.room) send(`/join ${room}`);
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
let session = newSession();

/** @returns {Session} */
function newSession() {
  return new Session(url, {
    show(entry) {
      log.add(entry);
      saveSoon();
    },
    showWaiting({ number, says, typed }) {
      log.addWaiting(number, says ? { ...says, who: session.name } : { kind: "notice", text: typed });
      labelWaiting();
    },
    removeWaiting: ({ number }) => log.removeWaiting(number),
    beforeSending: saveSession,
    update,
    askName,
    end,
  });
}

function labelWaiting() {
  log.labelWaiting(session.stage === "online" ? "sending…" : "not delivered yet");
}

function update() {
  find("send", HTMLButtonElement).disabled = !session.hasJoined;
  if (session.stage === "online" && door.open) {
    door.close();
    if (!document.activeElement?.closest("main, aside")) text.focus();
  }
  saveSoon();
  drawSoon();
}

function draw() {
  const { stage, name, room } = session;
  const words = { outside: "not joined", connecting: "connecting…", reconnecting: "reconnecting…", online: name };
  // A screen reader speaks it at each change.
  if (status.textContent !== words[stage]) status.replaceChildren(make("bdi", words[stage]));
  status.className = stage;
  find("room", HTMLElement).textContent = room;
  document.title = stage === "online" ? `${room} · maypole chat` : "maypole chat";
  labelWaiting();
  if (session.isListing) return;
  const sizes = stage === "online" ? new Map(session.rooms).set(room, session.members.size) : session.rooms;
  rooms.show(new Map([...sizes].map(([other, size]) => [other, String(size)])), room);
  members.show(new Map([...session.members].map((member) => [member, member === name ? "you" : ""])));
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
  let entries = log.entries;
  while (!storage.save("log", { latest: session.latest, entries }) && entries.length > 0) {
    entries = entries.slice(Math.ceil(entries.length / 2));
  }
}

function saveSoon() {
  saveTimer ||= setTimeout(saveAll, SAVE_MS);
}

/** @param {string} reason */
function askName(reason) {
  if (refusal.textContent !== reason) refusal.replaceChildren(...sentence(reason));
  if (!door.open) {
    nameInput.value ||= session.name;
    door.showModal();
    nameInput.select();
  }
}

// Whoever uses the tab next must find nothing of this member's.
function end() {
  nameInput.value = session.name;
  session = newSession();
  log.clear();
  setDraft("");
  storage.remove("session");
  storage.remove("log");
  update();
  askName("");
}

/** Returns whether it has been taken. If not, the log says why. @param {string} typed @returns {boolean} */
function send(typed) {
  log.follow();
  const lines = parseTyped(typed);
  if (typeof lines !== "string" && session.send(lines)) return true;
  log.add({ kind: "error", text: typeof lines === "string" ? lines : "not sent: too many lines would be waiting" });
  return false;
}

/** @param {string} draft */
function setDraft(draft) {
  text.value = draft;
  onDraftChange();
}

function onDraftChange() {
  text.rows = Math.min(text.value.split("\n").length, 6);
  saveSoon();
}

/** The focus goes into the menu, and back to its button. @param {boolean} isShown */
function showMenu(isShown) {
  if (menu.ariaExpanded === String(isShown)) return;
  const hadFocus = sidebar.contains(document.activeElement);
  document.body.classList.toggle("shows-menu", isShown);
  menu.ariaExpanded = String(isShown);
  if (isShown) sidebar.querySelector("button")?.focus();
  else if (hadFocus) menu.focus();
}

/** @param {string} id @param {() => void} act */
function onSubmit(id, act) {
  find(id, HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("naming", () => {
  const name = nameInput.value.trim();
  // The session's first line has spaces between its parts.
  if (/[\s\u0085]/.test(name)) return askName("a name has no spaces; try another");
  if (!name) return;
  askName("");
  session.join(name);
});
onSubmit("composer", () => send(text.value) && setDraft(""));
onSubmit("new-room", () => {
  if (!send(`/join ${roomInput.value}`)) return;
  roomInput.value = "";
  showMenu(false);
  text.focus();
});
text.addEventListener("input", onDraftChange);
text.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  text.form?.requestSubmit();
});
door.addEventListener("cancel", (event) => event.preventDefault());
menu.addEventListener("click", () => showMenu(true));
find("shade", HTMLElement).addEventListener("click", () => showMenu(false));
addEventListener("keydown", (event) => event.key === "Escape" && showMenu(false));
addEventListener("online", () => session.retryNow());
addEventListener("pagehide", saveAll);
document.addEventListener("visibilitychange", () => (document.hidden ? saveAll() : session.retryNow()));

/** @type {import("./session.js").Saved | null} */
const savedSession = storage.load("session");
/** @type {{ latest: number | null, entries: import("./session.js").Entry[] } | null} */
const savedLog = storage.load("log");
setDraft(storage.load("draft") ?? "");
if (savedSession) {
  for (const entry of savedLog?.entries ?? []) log.add(entry);
  session.resume(savedSession, savedLog?.latest ?? null);
  text.focus();
} else {
  askName("");
}
draw();
