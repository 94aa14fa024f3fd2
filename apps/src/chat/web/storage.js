// What a tab keeps for a reload. The browser drops it with the tab, and gives it to no other tab but a duplicate.

// A change of format takes a new version, and the page then starts afresh.
const PREFIX = "maypole-chat-1:";

/** @param {string} name @returns {any} Null if there is none. */
export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name) ?? "null");
  } catch {
    return null;
  }
}

/** @param {string} name @param {unknown} value @returns {boolean} False if storage is full or forbidden. */
export function save(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** @param {string} name */
export function remove(name) {
  try {
    sessionStorage.removeItem(PREFIX + name);
  } catch {
    // Storage is forbidden, and so holds nothing.
  }
}
