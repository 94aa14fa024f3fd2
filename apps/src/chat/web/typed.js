// From what a member has typed or pasted to the lines that the server gets.

const LONGEST_LINE = 4096;
const COMMANDS = ["say", "me", "msg", "join", "nick", "history", "who", "rooms", "help", "quit"];
// What a member cannot tell that it has typed or pasted.
const UNSEEN = /^[\s\p{Cc}\p{Default_Ignorable_Code_Point}\u2800]+/u;
// With either slash, and any punctuation around the word.
const LIKE_MSG = /^[/\\][^\p{L}\p{N}]*msg(?![\p{L}\p{N}])/iu;
const LIKE_JOIN = /^[/\\][^\p{L}\p{N}]*join(?![\p{L}\p{N}])/iu;
// Such as /usr/bin/foo, and the comments of code.
const PATH_OR_COMMENT = /^\/(?:[\p{L}\p{N}._~-]+\/|[/*]+(?:\s|$))/u;

/**
 * @typedef {object} Line
 * @property {string} command What the server gets.
 * @property {string} typed What to type for it.
 * @property {{ kind: "speech" | "action" | "private", to?: string, text: string }} [says] If it is for others to read.
 */

/** Two names are the same to the server if their keys are. @param {string} name @returns {string} */
export function keyOf(name) {
  const letters = name.replace(/\p{Default_Ignorable_Code_Point}/gu, "").normalize("NFKD");
  return letters.toLowerCase().toUpperCase().toLowerCase().normalize("NFKC");
}

/** Undefined unless it is a /join. @param {Line} line @returns {string | undefined} */
export function roomToJoin({ command }) {
  return /^\/join(?: |$)(.*)/s.exec(command)?.[1];
}

/** From its first visible character, with narrow letters for wide ones. @param {string} line @returns {string} */
function plain(line) {
  return line.replace(UNSEEN, "").normalize("NFKC");
}

/**
 * Whether it starts with a slash and `command`: scrambled, with one wrong letter, cut short, or run into what follows.
 * @param {string} line
 * @param {string} command
 * @returns {boolean}
 */
function isMistyped(line, command) {
  const word = /^[/\\]([^\s/\\]+)(?!\S)/.exec(plain(line))?.[1].toLowerCase();
  if (!word) return false;
  const letters = [...command];
  const isScrambled = word.length === command.length && letters.every((letter) => word.includes(letter));
  const slips = letters.map((letter, at) => `${command.slice(0, at)}.?${letter}?${command.slice(at + 1)}`);
  return isScrambled || word.startsWith(command) || command.startsWith(word) || new RegExp(`^(?:${slips.join("|")})$`).test(word);
}

/** @param {string} line @returns {boolean} */
function looksPrivate(line) {
  return LIKE_MSG.test(plain(line)) || isMistyped(line, "msg");
}

/** @param {string} line @returns {boolean} */
function looksLikeJoin(line) {
  return LIKE_JOIN.test(plain(line)) || isMistyped(line, "join");
}

/** Whether it may have been meant as one, and so must not be said to the room. @param {string} line @returns {boolean} */
function looksLikeCommand(line) {
  const seen = line.replace(UNSEEN, "");
  return looksPrivate(line) || looksLikeJoin(line) || (seen.startsWith("/") && !PATH_OR_COMMENT.test(seen));
}

/** @param {string} text @returns {Line} */
function spoken(text) {
  const command = `/say ${text}`;
  return { command, typed: looksLikeCommand(text) ? command : text, says: { kind: "speech", text } };
}

/** @param {string} to @param {string} text @returns {Line} */
function whispered(to, text) {
  const command = `/msg ${to} ${text}`;
  return { command, typed: command, says: { kind: "private", to, text } };
}

/** Returns a hint if the line cannot be sent. @param {string} line @returns {Line | string} */
function parseFirst(line) {
  if (!looksLikeCommand(line)) return spoken(line);
  const [, word, rest = ""] = /^(\S+)(?:\s(.*))?$/s.exec(line.replace(UNSEEN, "")) ?? [];
  const name = COMMANDS.find((known) => word.toLowerCase() === `/${known}`);
  if (!name && looksPrivate(line)) return "not sent: for one member, type /msg NAME TEXT; for the room, put /say before it";
  if (!name) return `unknown command ${word.slice(0, 33)}; to say this, put /say before it`;
  const text = rest.trim();
  if (name === "say" && text) return spoken(rest);
  if (name === "msg") {
    const [, to, message] = /^(\S+)\s+(.+)$/s.exec(text) ?? [];
    return to ? whispered(to, message) : "usage: /msg NAME TEXT";
  }
  const command = `/${name} ${text}`.trimEnd();
  if (name === "me" && text) return { command, typed: command, says: { kind: "action", text } };
  return { command, typed: command };
}

/**
 * Only the first line can be a command, so that nothing pasted runs by accident. After a /msg, all go to that member.
 * @param {string} text
 * @returns {Line[] | string} The lines, or a hint if none is to be sent.
 */
export function parseTyped(text) {
  const [firstText, ...others] = text.split(/\r\n|\r|\n/).filter((line) => line.trim());
  if (firstText === undefined) return [];
  const first = parseFirst(firstText);
  if (typeof first === "string") return first;
  const to = first.says?.to;
  if (!/^\s*\/say\s/i.test(firstText)) {
    const advice = "to say it all to the room, put /say before the first";
    if (others.some(looksPrivate)) return `not sent: only the first line can be a /msg; ${advice}`;
    // As speech, it would leave the lines after it in the wrong room.
    if (!to && others.some(looksLikeJoin)) return `not sent: only the first line can be a /join; ${advice}`;
  }
  const lines = [first, ...others.map((line) => (to ? whispered(to, line) : spoken(line)))];
  const isTooLong = lines.some(({ command }) => new TextEncoder().encode(command.replace(/^\/say /, "")).length > LONGEST_LINE);
  return isTooLong ? `not sent: the limit of a line is ${LONGEST_LINE} bytes` : lines;
}

/**
 * The draft with a line added. Undefined if that line would not then mean what it does alone.
 * @param {string} draft
 * @param {string} typed
 * @returns {string | undefined}
 */
export function withLine(draft, typed) {
  if (!draft.trim()) return typed;
  const alone = parseFirst(typed);
  if (typeof alone === "string" || !alone.says) return undefined;
  const drafts = [typed, alone.says.text].map((line) => `${draft}\n${line}`);
  return drafts.find((text) => {
    const lines = parseTyped(text);
    return typeof lines !== "string" && lines.at(-1)?.command === alone.command;
  });
}

/** @param {string} draft @param {string} typed @returns {boolean} */
export function isInDraft(draft, typed) {
  const lines = parseTyped(draft);
  return typeof lines === "string" ? draft.split("\n").includes(typed) : lines.some((line) => line.typed === typed);
}
