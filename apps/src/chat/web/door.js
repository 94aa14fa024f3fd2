// The dialog that asks for a name.

import { find, onSubmit } from "./dom.js";
import { sentence } from "./text.js";

export class Door {
  #dialog = find("door", HTMLDialogElement);
  #input = find("name", HTMLInputElement);
  #reason = find("refusal", HTMLElement);
  /** What the member has done since it opened. @type {"nothing" | "typing" | "submitted"} */
  #use = "nothing";

  /** @param {(name: string) => void} choose */
  constructor(choose) {
    this.#dialog.addEventListener("cancel", (event) => event.preventDefault());
    for (const type of ["keydown", "pointerdown", "input"]) {
      this.#input.addEventListener(type, () => (this.#use = "typing"));
    }
    onSubmit("naming", () => {
      const name = this.#input.value.trim();
      // The session's first line has spaces between its parts.
      if (/[\s\u0085]/.test(name)) return this.#say("a name has no spaces; try another");
      if (!name) return;
      this.#say("");
      this.#use = "submitted";
      choose(name);
    });
  }

  /** @param {string} reason @param {string} name To suggest, if it is not open yet. */
  ask(reason, name) {
    this.#say(reason);
    if (this.#dialog.open) {
      // A welcome that comes later than this refusal is no answer to the member's Enter.
      if (this.#use === "submitted") this.#use = "typing";
      return;
    }
    this.#use = "nothing";
    this.#input.value = name;
    this.#dialog.showModal();
    this.#input.select();
  }

  /**
   * The server has taken the name. Keys that were meant for the dialog must not reach the draft, so the dialog stays
   * for a member who is typing, and a draft that Enter would send gets no focus.
   * @param {string} name
   * @param {HTMLTextAreaElement} draft
   * @param {HTMLElement} elsewhere
   */
  admit(name, draft, elsewhere) {
    if (!this.#dialog.open) return;
    if (this.#use === "typing") return this.#say(`you are in as ${name}; join with that name, or with another`);
    this.#dialog.close();
    (this.#use === "submitted" && !draft.value ? draft : elsewhere).focus();
  }

  /** @param {string} reason */
  #say(reason) {
    // A screen reader speaks it at each change.
    if (this.#reason.textContent !== reason) this.#reason.replaceChildren(...sentence(reason));
  }
}
