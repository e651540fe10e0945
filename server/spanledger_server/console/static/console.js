// Keyboard shortcuts, the theme toggle and chart tooltips. Every page also works without JavaScript.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

const selectAll = (selector, parent = document) => [...parent.querySelectorAll(selector)];

function toggleTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
}

// Move the focus to the next visible row if `direction` is 1, or to the previous one if it is -1.
function moveRowFocus(direction) {
  const rows = selectAll("main tbody tr, main .span, main .step");
  const targets = rows.map((row) => row.querySelector("a, summary"));
  const focusedIndex = rows.findIndex((row) => row.contains(document.activeElement));
  const candidates =
    direction > 0 ? targets.slice(focusedIndex + 1) : targets.slice(0, Math.max(focusedIndex, 0)).reverse();
  candidates.find((target) => target?.checkVisibility())?.focus();
}

const SHORTCUTS = {
  "/": () => document.getElementById("find-run")?.focus(),
  "?": () => document.getElementById("shortcuts")?.togglePopover(),
  j: () => moveRowFocus(1),
  k: () => moveRowFocus(-1),
  t: toggleTheme,
};

let lastKey = "";
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input, select, textarea")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const hasNavigationPrefix = lastKey === "g";
  lastKey = hasNavigationPrefix ? "" : event.key;
  const chart = event.target.closest(".plot");
  if (hasNavigationPrefix) {
    selectAll("nav [data-key]").find((link) => link.dataset.key === event.key)?.click();
  } else if (chart && (event.key === "ArrowLeft" || event.key === "ArrowRight")) {
    const columns = selectAll("a", chart);
    columns[columns.indexOf(event.target) + (event.key === "ArrowLeft" ? -1 : 1)]?.focus();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    SHORTCUTS[event.key]();
  } else {
    return;
  }
  event.preventDefault();
});

for (const type of ["mouseover", "focusin"]) {
  addEventListener(type, ({ target }) => {
    const column = target.closest?.(".plot a");
    for (const tooltip of selectAll(".tooltip")) {
      tooltip.textContent = tooltip.closest(".chart").contains(column) ? column.ariaLabel : "";
    }
  });
}

addEventListener("click", ({ target }) => {
  if (target.closest("#theme")) toggleTheme();
  // Expand the span that a clicked link refers to.
  const hash = target.closest("a[href^='#span-']")?.hash;
  if (hash) document.getElementById(hash.slice(1))?.setAttribute("open", "");
});
