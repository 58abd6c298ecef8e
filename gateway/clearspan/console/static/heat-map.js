// Selects a region of the heat map that charts/heat_map.py draws, by pointer or by keyboard.
"use strict";

for (const plot of document.querySelectorAll(".heat-plot")) {
  // Each edge is a pair: its parameter for a URL, and its label for people.
  const { url, times, latencies, counts } = JSON.parse(plot.dataset.grid);
  const columns = times.length - 1;
  const rows = latencies.length - 1;
  const cursor = plot.querySelector(".heat-cursor");
  const readout = document.getElementById("heat-readout");
  const instructions = readout.textContent;
  const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowDown: [0, -1], ArrowUp: [0, 1] };
  const PAGE_CELLS = 10;

  // The region lies between these two cells. Row 0 has the quickest requests.
  let anchor = { column: columns - 1, row: rows - 1 };
  let corner = anchor;
  let isDragging = false;

  const cellAt = (column, row) => ({
    column: Math.max(0, Math.min(columns - 1, Math.floor(column))),
    row: Math.max(0, Math.min(rows - 1, Math.floor(row))),
  });

  const cellUnder = ({ clientX, clientY }) => {
    const box = plot.getBoundingClientRect();
    return cellAt(((clientX - box.left) / box.width) * columns, ((box.bottom - clientY) / box.height) * rows);
  };

  const edges = () => ({
    left: Math.min(anchor.column, corner.column),
    right: Math.max(anchor.column, corner.column) + 1,
    bottom: Math.min(anchor.row, corner.row),
    top: Math.max(anchor.row, corner.row) + 1,
  });

  const show = () => {
    const { left, right, bottom, top } = edges();
    const shares = { x: left / columns, width: (right - left) / columns, y: 1 - top / rows, height: (top - bottom) / rows };
    for (const [name, share] of Object.entries(shares)) cursor.setAttribute(name, `${100 * share}%`);
    cursor.setAttribute("visibility", "visible");
    const cells = counts.slice(left, right).flatMap((column) => column.slice(bottom, top));
    const count = Math.ceil(cells.reduce((sum, cell) => sum + cell, 0));
    const about = cells.every(Number.isInteger) ? "" : "About ";
    readout.textContent =
      `${about}${count.toLocaleString("en")} ${count === 1 ? "request" : "requests"} ` +
      `of ${latencies[bottom][1]} to ${latencies[top][1]}, from ${times[left][1]} to ${times[right][1]}`;
  };

  const hide = () => {
    isDragging = false;
    anchor = corner;
    cursor.setAttribute("visibility", "hidden");
    readout.textContent = instructions;
  };

  const compare = () => {
    const { left, right, bottom, top } = edges();
    const target = new URL(url, location);
    const region = { from: times[left], to: times[right], min: latencies[bottom], max: latencies[top] };
    for (const [name, [parameter]] of Object.entries(region)) target.searchParams.set(name, parameter);
    location.assign(target);
  };

  plot.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    isDragging = true;
    anchor = corner = cellUnder(event);
    plot.setPointerCapture(event.pointerId);
    show();
  });
  plot.addEventListener("pointermove", (event) => {
    corner = cellUnder(event);
    if (!isDragging) anchor = corner;
    show();
  });
  plot.addEventListener("pointerup", () => {
    if (isDragging) compare();
    isDragging = false;
  });
  plot.addEventListener("keydown", (event) => {
    const pages = { PageUp: [-PAGE_CELLS, 0], PageDown: [PAGE_CELLS, 0], Home: [-columns, 0], End: [columns, 0] };
    const move = ARROWS[event.key] ?? pages[event.key];
    if (move && !event.altKey && !event.metaKey) {
      event.preventDefault();
      corner = cellAt(corner.column + move[0], corner.row + move[1]);
      if (!event.shiftKey) anchor = corner;
      show();
    } else if (event.key === "Enter") {
      compare();
    } else if (event.key === "Escape") {
      hide();
    }
  });
  plot.addEventListener("focus", show);
  for (const type of ["pointerleave", "pointercancel", "blur"]) plot.addEventListener(type, hide);
}
