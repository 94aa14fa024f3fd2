// From what a member has typed or pasted to the lines that the server gets.

const LONGEST_LINE = 4096;
const COMMANDS = ["say", "me", "msg", "join", "nick", "history", "who", "rooms", "help", "quit"];

/**
 * @typedef {object} Line
 * @property {string} command What the server gets.
 * @property {string} typed What to type for it.
 * @property {{ kind: "speech" | "action" | "private", to?: string, text: string }} [says] If it is for others to read.
 */

/** @param {string} text @returns {Line} */
function spoken(text) {
  const command = `/say ${text}`;
  return { command, typed: text.trimStart().startsWith("/") ? command : text, says: { kind: "speech", text } };
}

/** @param {string} to @param {string} text @returns {Line} */
function whispered(to, text) {
  const command = `/msg ${to} ${text}`;
  return { command, typed: command, says: { kind: "private", to, text } };
}

/** Returns a hint if the line cannot be sent. @param {string} line @returns {Line | string} */
function parseFirst(line) {
  // A path such as /usr/bin/foo is no command.
  const [, word, rest] = /^\s*\/(\p{L}+)(?:\s(.*))?$/su.exec(line) ?? [];
  if (!word) return spoken(line);
  const name = word.toLowerCase();
  const text = rest?.trim();
  // It may be a mistyped /msg, which the room must not see.
  if (!COMMANDS.includes(name)) return `unknown command /${word.slice(0, 32)}; to say this, put /say before it`;
  if (name === "say" && text) return spoken(rest);
  if (name === "me" && text) return { command: line, typed: line, says: { kind: "action", text } };
  const [, to, message] = (name === "msg" && /^(\S+)\s+(.+)$/s.exec(text ?? "")) || [];
  return to ? whispered(to, message) : { command: line, typed: line };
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
  if (!to && /^\s*\/msg(\s|$)/i.test(firstText)) return "usage: /msg NAME TEXT";
  const lines = [first, ...others.map((line) => (to ? whispered(to, line) : spoken(line)))];
  const isTooLong = lines.some(({ command }) => new TextEncoder().encode(command.replace(/^\/say /, "")).length > LONGEST_LINE);
  return isTooLong ? `not sent: the limit of a line is ${LONGEST_LINE} bytes` : lines;
}
