// The WebSocket: it notices when that has gone silent, and opens another when the server can be reached again.

const FIRST_DELAY_MS = 500;
const LONGEST_DELAY_MS = 3000;
// After this much silence the server is asked for a sign of life. Without one, the connection is taken for lost.
const QUIET_MS = 3000;
const ANSWER_MS = 6000;
// The least time that a socket gets to open. It is short, since one that was tried during an outage may never open.
const OPENING_MS = 3500;
// Short enough that the probes under way never take all six connections that a browser allows.
const PROBE_MS = 10_000;
// Chromium goes on connecting for requests that were given up, and new ones wait behind those long after an outage. Its
// sockets do not, so there a probe that is silent for its head start is not waited for.
const PROBES_CAN_STICK = navigator.userAgent.includes("Chrome/");
const HEAD_START_MS = 300;

/**
 * @typedef {object} Listener
 * @property {() => void} open
 * @property {(line: string) => void} receive
 * @property {() => void} lose It must answer with `close` or `reopen`.
 */

export class Connection {
  #url;
  #listener;
  /** @type {WebSocket | undefined} */
  #socket;
  /** It wants a socket, and has none. */
  #isBetween = false;
  /** For the next attempt, or for the socket's silence. */
  #timer = 0;
  #delay = FIRST_DELAY_MS;
  #socketMadeAt = 0;
  /** How long the last probe took that came back in this outage. */
  #probeTime = 0;

  /** @param {URL} url @param {Listener} listener */
  constructor(url, listener) {
    this.#url = url;
    this.#listener = listener;
  }

  /** @param {number} patience In milliseconds. */
  open(patience = QUIET_MS + ANSWER_MS) {
    this.close();
    this.#socketMadeAt = performance.now();
    this.#socket = new WebSocket(this.#url);
    this.#socket.onopen = () => {
      this.#watchSilence();
      this.#listener.open();
    };
    this.#socket.onmessage = (/** @type {MessageEvent<string>} */ event) => {
      this.#watchSilence();
      this.#listener.receive(event.data);
    };
    this.#socket.onclose = () => this.#listener.lose();
    this.#after(patience, () => this.#listener.lose());
  }

  /** @param {string} lines */
  send(lines) {
    this.#socket?.send(lines);
  }

  close() {
    clearTimeout(this.#timer);
    this.#isBetween = false;
    if (!this.#socket) return;
    this.#socket.onopen = this.#socket.onclose = this.#socket.onmessage = null;
    this.#socket.close();
    this.#socket = undefined;
  }

  /** Tries until a socket is open, or has failed. */
  reopen() {
    this.close();
    if (performance.now() - this.#socketMadeAt > LONGEST_DELAY_MS) this.#delay = FIRST_DELAY_MS;
    this.#isBetween = true;
    this.#attemptLater();
  }

  /** Cuts short the wait for the next attempt. */
  retryNow() {
    if (this.#isBetween) this.#attempt();
  }

  /** @param {number} delay @param {() => void} act */
  #after(delay, act) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(act, delay);
  }

  #watchSilence() {
    this.#probeTime = 0;
    this.#after(QUIET_MS, () => {
      this.send("/mark");
      this.#after(ANSWER_MS, () => this.#listener.lose());
    });
  }

  #attemptLater() {
    // With jitter, so that a server that restarts does not get everyone back at once.
    this.#after(this.#delay * (1 - Math.random() / 4), () => this.#attempt());
    this.#delay = Math.min(2 * this.#delay, LONGEST_DELAY_MS);
  }

  // A plain request goes first, and a socket only when that has come back. Firefox holds back a socket for longer after
  // each refusal, and one that is given up keeps one of its six connections to the host.
  async #attempt() {
    this.#attemptLater();
    const blindly = PROBES_CAN_STICK ? setTimeout(() => this.#openIfWanted(), HEAD_START_MS) : 0;
    const start = performance.now();
    const request = fetch("icon.svg", { method: "HEAD", cache: "no-store", signal: AbortSignal.timeout(PROBE_MS) });
    const response = await request.catch(() => null);
    clearTimeout(blindly);
    if (!response?.ok) return;
    this.#probeTime = performance.now() - start;
    this.#openIfWanted();
  }

  #openIfWanted() {
    // A slow network gets longer.
    if (this.#isBetween) this.open(Math.max(OPENING_MS, 3 * this.#probeTime));
  }
}
