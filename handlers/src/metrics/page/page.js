// Asks for the dump every 2 s, and plots what it has seen.

/**
 * @typedef {{problem?: string, lag_seconds: number, busy_seconds: number, idle_seconds: number,
 *   buffered_bytes: number, streams: number}} Loop
 * @typedef {{loop: number, bytes?: number, messages?: number, handler: string, details: string}} Offender
 * @typedef {{loops: Loop[], streams: Offender[], mailboxes: Offender[], handlers: Offender[]}} Dump
 */

const PERIOD_MS = 2000;
const POINTS = 60;
const SVG = "http://www.w3.org/2000/svg";

/** The latest readings of each loop. @type {Loop[][]} */
const seen = [];

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {(string | Node)[]} parts */
function cell(...parts) {
  const made = document.createElement("td");
  made.append(...parts);
  return made;
}

/** @param {HTMLElement[]} cells */
function row(...cells) {
  const made = document.createElement("tr");
  made.append(...cells);
  return made;
}

/**
 * @param {number[]} values
 * @param {number} leastTop
 * @param {(value: number) => string} format
 */
function plot(values, leastTop, format) {
  const most = Math.max(...values);
  const top = Math.max(most, leastTop);
  const line = document.createElementNS(SVG, "polyline");
  const start = POINTS - values.length;
  line.setAttribute("points", values.map((value, at) => `${start + at},${1 - value / top}`).join(" "));
  const picture = document.createElementNS(SVG, "svg");
  picture.setAttribute("viewBox", `0 -0.05 ${POINTS - 1} 1.1`);
  picture.setAttribute("preserveAspectRatio", "none");
  picture.setAttribute("aria-hidden", "true");
  picture.append(line);
  return cell(picture, `${format(values[values.length - 1])} (most: ${format(most)})`);
}

/** @param {Loop[]} readings */
function load(readings) {
  const shares = readings.slice(1).map((now, at) => {
    const busy = now.busy_seconds - readings[at].busy_seconds;
    return busy / (busy + now.idle_seconds - readings[at].idle_seconds);
  });
  if (shares.length === 0) return cell("measuring");
  if (shares.some(Number.isNaN)) return cell("not measured");
  return plot(shares, 1, (share) => `${(100 * share).toFixed(0)}%`);
}

/**
 * @param {Loop} loop
 * @param {number} index
 */
function loopRow(loop, index) {
  if (loop.problem) {
    const problem = cell(loop.problem);
    problem.colSpan = 4;
    problem.className = "problem";
    return row(cell(String(index)), problem);
  }
  // Less time than before means a new process.
  const earlier = (seen[index] ?? []).filter((reading) => reading.idle_seconds <= loop.idle_seconds);
  const readings = [...earlier, loop].slice(-POINTS);
  seen[index] = readings;
  const lags = readings.map((reading) => 1000 * reading.lag_seconds);
  const buffers = readings.map((reading) => reading.buffered_bytes);
  const lag = plot(lags, 10, (ms) => `${ms.toFixed(1)} ms`);
  return row(cell(String(index)), load(readings), lag, plot(buffers, 2 ** 20, size), cell(String(loop.streams)));
}

/** @param {Offender} offender */
function offenderRow({ loop, bytes, messages, handler, details }) {
  const amount = bytes === undefined ? `${messages} messages` : size(bytes);
  return row(cell(amount), cell(`loop ${loop}`), cell(handler), cell(details));
}

/** @param {Dump} dump */
function show(dump) {
  element("loops").replaceChildren(...dump.loops.map(loopRow));
  for (const kind of /** @type {const} */ (["streams", "mailboxes", "handlers"])) {
    const rows = dump[kind].map(offenderRow);
    element(kind).replaceChildren(...(rows.length ? rows : [row(cell("None"))]));
  }
}

async function refresh() {
  const status = element("status");
  try {
    const response = await fetch("dump.json", { signal: AbortSignal.timeout(2 * PERIOD_MS) });
    show(await response.json());
    status.textContent = "Live";
    status.className = "";
  } catch {
    status.textContent = "The server does not answer";
    status.className = "problem";
  }
  setTimeout(refresh, PERIOD_MS);
}

refresh();
