// The theme follows the system's, until the button chooses the other one.
"use strict";

{
  const KEY = "clearspan-theme";
  const root = document.documentElement;
  const systemTheme = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

  root.dataset.theme = localStorage.getItem(KEY) ?? "";
  document.addEventListener("click", (event) => {
    if (event.target.id !== "theme") return;
    const theme = (root.dataset.theme || systemTheme()) === "dark" ? "light" : "dark";
    root.dataset.theme = theme === systemTheme() ? "" : theme;
    localStorage.setItem(KEY, root.dataset.theme);
  });
}
