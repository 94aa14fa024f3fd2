// Who is in the room, and which rooms there are, as the server's notices tell it.

export class Roster {
  /** @type {Set<string>} */
  members = new Set();
  /** @type {Map<string, number>} */
  rooms = new Map();
  /** Those two are only partly there, until `endLists`. */
  isListing = false;

  /** The list that the last line belonged to. A long one takes several. */
  #listing = "";
  /** The lists that the member asked for, which are shown as well as noted. @type {Set<string>} */
  #wanted = new Set();
  #showsListing = false;

  /** @param {string} list "who" or "rooms". */
  want(list) {
    this.#wanted.add(list);
  }

  /** The next line of a list is its first. */
  restartLists() {
    this.#listing = "";
  }

  endLists() {
    this.isListing = false;
  }

  /** @param {string} before @param {string} after */
  rename(before, after) {
    this.members.delete(before);
    this.members.add(after);
  }

  /** @param {string} notice @returns {boolean} Whether the member is to see it. */
  note(notice) {
    let part;
    if ((part = /^(\S+) joined$/.exec(notice))) this.members.add(part[1]);
    else if ((part = /^(\S+) left$/.exec(notice))) this.members.delete(part[1]);
    else if ((part = /^(\S+) is now known as (\S+)$/.exec(notice))) this.rename(part[1], part[2]);
    else if ((part = /^members of \S+: (.*)$/.exec(notice))) {
      this.#continueList("who", this.members);
      for (const name of part[1].split(", ")) this.members.add(name);
      return this.#showsListing;
    } else if ((part = /^rooms: (.*)$/.exec(notice))) {
      this.#continueList("rooms", this.rooms);
      for (const [, room, size] of part[1].matchAll(/(\S+) \((\d+)\)(?:, |$)/g)) this.rooms.set(room, Number(size));
      return this.#showsListing;
    }
    return true;
  }

  // Other lines can come between those of a long list.
  /** @param {string} list @param {{ clear(): void }} items */
  #continueList(list, items) {
    if (list === this.#listing) return;
    this.#listing = list;
    this.isListing = true;
    items.clear();
    this.#showsListing = this.#wanted.delete(list);
  }
}
