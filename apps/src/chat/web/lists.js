// The lists of rooms and of members. An item keeps its button for as long as it is there, and so the keyboard's focus.

import { make } from "./dom.js";

export class List {
  /** @type {Map<string, HTMLElement>} */
  #buttons = new Map();
  #list;
  #label;
  #choose;

  /**
   * @param {HTMLElement} list
   * @param {(name: string) => HTMLElement} label
   * @param {(name: string) => void} choose
   */
  constructor(list, label, choose) {
    this.#list = list;
    this.#label = label;
    this.#choose = choose;
  }

  /** @param {Map<string, string>} notes By the items' names. @param {string} [current] */
  show(notes, current) {
    for (const [name, button] of this.#buttons) {
      if (!notes.has(name)) this.#remove(name, button);
    }
    // The order never changes, so no button has to move.
    let next = this.#list.firstElementChild;
    for (const name of [...notes.keys()].sort((one, other) => one.localeCompare(other) || (one < other ? -1 : 1))) {
      let button = this.#buttons.get(name);
      if (button) next = button.parentElement?.nextElementSibling ?? null;
      else button = this.#add(name, next);
      const note = notes.get(name) ?? "";
      if (button.lastChild && button.lastChild.textContent !== note) button.lastChild.textContent = note;
      button.ariaCurrent = String(name === current);
    }
  }

  /** @param {string} name @param {Element | null} next @returns {HTMLElement} */
  #add(name, next) {
    const button = make("button", this.#label(name), make("small"));
    button.onclick = () => this.#choose(name);
    this.#buttons.set(name, button);
    this.#list.insertBefore(make("li", button), next);
    return button;
  }

  /** @param {string} name @param {HTMLElement} button */
  #remove(name, button) {
    const item = button.parentElement;
    if (document.activeElement === button) {
      const neighbour = item?.nextElementSibling ?? item?.previousElementSibling;
      (neighbour?.querySelector("button") ?? this.#list).focus();
    }
    item?.remove();
    this.#buttons.delete(name);
  }
}
