// What every page does: keep its live regions fresh, show that it is loading, and take shortcuts.
"use strict";

const WAIT_SECS = 0.5;
const RETRY_SECS = 2;

// The cookie is set by now, so the token is removed from the URL before someone copies it.
{
  const url = new URL(location);
  if (url.searchParams.has("token")) {
    url.searchParams.delete("token");
    history.replaceState(null, "", url);
  }
}

// A region is an element that `refreshing` in layout.py has marked. Its replacement may be marked too.
function setUp(root) {
  root.querySelectorAll(".graph").forEach(showTaggedBox);
  for (const each of [root, ...root.querySelectorAll("[data-refresh-url]")]) {
    if (each.dataset.refreshUrl) refreshLater(each, 0);
  }
}

function refreshLater(region, leastSecs) {
  setTimeout(refresh, 1000 * Math.max(leastSecs, region.dataset.refreshSecs), region);
}

async function refresh(region) {
  if (!region.isConnected) return;
  if (document.hidden || isInUse(region)) return refreshLater(region, WAIT_SECS);
  let response, page;
  try {
    response = await fetch(region.dataset.refreshUrl);
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    showStale("The console does not answer");
    return refreshLater(region, RETRY_SECS);
  }
  const fresh = page.getElementById(region.id);
  if (fresh) {
    showStale("");
    if (isInUse(region)) return refreshLater(region, WAIT_SECS);
    replace(region, fresh);
    setUp(fresh);
  } else if (response.status < 500) {
    location.reload(); // The server is back, or the visitor has been signed out.
  } else {
    showStale(page.querySelector("h1")?.textContent ?? "The console failed");
    refreshLater(region, RETRY_SECS);
  }
}

// Replacing a region would lose a selection of its text, or move a link from under a click.
function isInUse(region) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && region.contains(selection.anchorNode);
  return isSelected || region.querySelector("a:hover, :active") !== null;
}

function replace(region, fresh) {
  const links = (root) => [...root.querySelectorAll("a")];
  const focused = links(region).indexOf(document.activeElement);
  const { href, className } = document.activeElement;
  const opened = [...region.querySelectorAll("details")].map((details) => details.open);
  const details = fresh.querySelectorAll("details");
  if (details.length === opened.length) details.forEach((each, index) => (each.open = opened[index]));
  region.replaceWith(fresh);
  if (focused >= 0) {
    const successors = links(fresh);
    const same = successors.find((link) => link.href === href && link.className === className);
    (same ?? successors[focused] ?? successors.at(-1))?.focus({ preventScroll: true });
  }
}

// A graph that is wider than the screen opens at the step that matters, such as the bottleneck.
function showTaggedBox(graph) {
  const box = graph.querySelector(".node-tag")?.parentNode.getBoundingClientRect();
  const frame = graph.getBoundingClientRect();
  if (box) graph.scrollLeft += box.left + box.width / 2 - (frame.left + frame.width / 2);
}

function showStale(reason) {
  const banner = document.getElementById("stale");
  const text = reason && `${reason}. This page is out of date, and keeps trying.`;
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !reason;
}

setUp(document.body);

addEventListener("beforeunload", () => document.body.classList.add("loading"));
addEventListener("pageshow", () => document.body.classList.remove("loading"));

// An empty field would only lengthen the URL.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) {
    if (value === "") formData.delete(name);
  }
}, true);

const rangeMenu = document.getElementById("range");
addEventListener("click", (event) => {
  if (rangeMenu && !rangeMenu.contains(event.target)) rangeMenu.open = false;
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape" && rangeMenu?.open) {
    rangeMenu.open = false;
    rangeMenu.querySelector("summary").focus();
  } else if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    document.getElementById("search")?.focus();
  }
});
