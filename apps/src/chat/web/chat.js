// The page. Whatever a member wrote reaches it only as a text node.

import { Session } from "./session.js";

const MOST_ENTRIES = 1000;

/** @template {HTMLElement} T @param {string} id @param {new () => T} type @returns {T} */
function find(id, type) {
  const element = document.getElementById(id);
  if (element instanceof type) return element;
  throw new Error(`the page has no ${type.name} called ${id}`);
}

const [log, status, rooms, members, menu] = ["log", "status", "rooms", "members", "menu"].map((id) => find(id, HTMLElement));
const [text, nameInput, roomInput] = ["text", "name", "room-name"].map((id) => find(id, HTMLInputElement));
const door = find("door", HTMLDialogElement);

/** @param {string} tag @param {...(Node | string)} children @returns {HTMLElement} */
function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

/** Each name has its own colour. @param {string} name @returns {HTMLElement} */
function nameTag(name) {
  const tag = make("bdi", name);
  const hue = [...name].reduce((sum, letter) => (sum * 47 + (letter.codePointAt(0) ?? 0)) % 359, 0);
  tag.className = "name";
  tag.style.setProperty("--hue", String(hue));
  return tag;
}

const clock = new Intl.DateTimeFormat([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
/** Whether the log keeps its newest line in view. It does not while the member reads further up. */
let follows = true;
let lastTop = 0;

/** @param {import("./session.js").Entry} entry */
function show({ kind, who, to, text }) {
  const speakers = [who, to].flatMap((name, index) => (name ? [...(index ? ["→ "] : []), nameTag(name), " "] : []));
  const line = make("p", make("time", clock.format()), make("span", ...speakers, make("bdi", text)));
  line.className = kind;
  log.append(line);
  if (log.childElementCount > MOST_ENTRIES) {
    log.firstElementChild?.remove();
    // The browser will scroll up to make up for it.
    lastTop = 0;
  }
  scrollSoon();
}

/** For work that a flood of lines must not repeat. @param {() => void} work @returns {() => void} */
function onceAFrame(work) {
  let frame = 0;
  return () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      work();
    });
  };
}

const scrollSoon = onceAFrame(() => {
  if (follows) log.scrollTop = lastTop = log.scrollHeight - log.clientHeight;
});

/** @typedef {{ label: HTMLElement, note: string, isCurrent: boolean, act: () => void }} Item */

/** @param {HTMLElement} list @param {Item[]} items */
function fill(list, items) {
  // Redrawing would take the keyboard's focus away.
  const summary = JSON.stringify(items.map(({ label, note, isCurrent }) => [label.textContent, note, isCurrent]));
  if (list.dataset.summary === summary) return;
  list.dataset.summary = summary;
  list.replaceChildren();
  for (const { label, note, isCurrent, act } of items) {
    const button = make("button", label, make("small", note));
    button.ariaCurrent = String(isCurrent);
    button.onclick = () => {
      showMenu(false);
      act();
    };
    list.append(make("li", button));
  }
}

function draw() {
  const { stage, name, room } = session;
  const words = { outside: "not joined", connecting: "connecting…", reconnecting: "reconnecting…", online: name };
  status.textContent = words[stage];
  status.className = stage;
  find("room", HTMLElement).textContent = room;
  find("send", HTMLButtonElement).disabled = stage !== "online";
  document.title = stage === "online" ? `${room} · maypole chat` : "maypole chat";
  const sizes = stage === "online" ? new Map(session.rooms).set(room, session.members.size) : session.rooms;
  fill(rooms, [...sizes].map(([other, size]) => ({
    label: make("bdi", other),
    note: String(size),
    isCurrent: other === room,
    act: () => other === room || session.say(`/join ${other}`),
  })));
  fill(members, [...session.members].sort((one, other) => one.localeCompare(other)).map((member) => ({
    label: nameTag(member),
    note: member === name ? "you" : "",
    isCurrent: false,
    act: () => {
      text.value = `/msg ${member} ${text.value.replace(/^\/msg \S+ /, "")}`;
      text.focus();
    },
  })));
}

/** Keeps the name and the room for a reload. Each tab has its own. */
function remember() {
  const { stage, name, room } = session;
  const seat = stage === "outside" ? null : { name, room };
  if (JSON.stringify(seat) !== JSON.stringify(history.state)) history.replaceState(seat, "");
}

const drawSoon = onceAFrame(draw);

function update() {
  remember();
  drawSoon();
}

/** @param {string} reason */
function askName(reason) {
  find("refusal", HTMLElement).textContent = reason;
  nameInput.value = session.name;
  door.showModal();
  nameInput.select();
}

/** @param {boolean} isShown */
function showMenu(isShown) {
  document.body.classList.toggle("shows-menu", isShown);
  menu.ariaExpanded = String(isShown);
}

/** @param {string} id @param {() => void} act */
function onSubmit(id, act) {
  find(id, HTMLFormElement).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

const url = new URL("chat", location.href);
url.protocol = url.protocol.replace("http", "ws");
const session = new Session(url, { show, update, askName });

onSubmit("naming", () => {
  const name = nameInput.value.trim();
  if (!name) return;
  door.close();
  text.focus();
  session.join(name, session.room, false);
});
onSubmit("composer", () => {
  follows = true;
  if (!text.value.trim() || session.say(text.value)) text.value = "";
});
onSubmit("new-room", () => {
  if (!session.say(`/join ${roomInput.value}`)) return;
  roomInput.value = "";
  showMenu(false);
  text.focus();
});
door.addEventListener("cancel", (event) => event.preventDefault());
menu.addEventListener("click", () => showMenu(true));
find("shade", HTMLElement).addEventListener("click", () => showMenu(false));
addEventListener("keydown", (event) => event.key === "Escape" && showMenu(false));
addEventListener("online", () => session.retryNow());
document.addEventListener("visibilitychange", () => document.hidden || session.retryNow());
log.addEventListener("scroll", () => {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  // New lines move the end too, so only a move upwards means to stay behind.
  follows = isAtEnd || (follows && log.scrollTop >= lastTop - 1);
});
new ResizeObserver(scrollSoon).observe(log);

/** @type {{ name: string, room: string } | null} */
const before = history.state;
if (before) session.join(before.name, before.room, true);
else askName("");
draw();
