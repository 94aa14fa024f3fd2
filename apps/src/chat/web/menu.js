// On a narrow screen the sidebar is a menu over the page. It holds the focus while it is open.

import { find } from "./dom.js";

const button = find("menu", HTMLElement);
const sidebar = find("sidebar", HTMLElement);
const main = find("main", HTMLElement);

/** The focus goes into the menu, and back to its button. @param {boolean} isShown */
export function showMenu(isShown) {
  if (button.ariaExpanded === String(isShown)) return;
  const hadFocus = sidebar.contains(document.activeElement);
  document.body.classList.toggle("shows-menu", isShown);
  button.ariaExpanded = String(isShown);
  main.inert = isShown;
  if (isShown) sidebar.querySelector("button")?.focus();
  else if (hadFocus) button.focus();
}

/** From the last control to the first, and back. @param {KeyboardEvent} event */
function wrapFocus(event) {
  /** @type {HTMLElement[]} */
  const controls = Array.from(sidebar.querySelectorAll("button, input"));
  if (event.shiftKey) controls.reverse();
  if (sidebar.contains(document.activeElement) && document.activeElement !== controls.at(-1)) return;
  event.preventDefault();
  controls[0].focus();
}

button.addEventListener("click", () => showMenu(true));
find("shade", HTMLElement).addEventListener("click", () => showMenu(false));
// On a wide screen the button is gone, and the sidebar is part of the page.
addEventListener("resize", () => button.offsetParent || showMenu(false));
addEventListener("keydown", (event) => {
  if (!main.inert || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") showMenu(false);
  if (event.key === "Tab") wrapFocus(event);
});
