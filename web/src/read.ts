/** The data that views/report/page.py puts in the page. */

import type { Report } from "./data";

export function readReport(): Promise<Report> {
  const packed = atob(document.getElementById("data")?.textContent ?? "");
  const bytes = new Uint8Array(packed.length).map((_, index) => packed.charCodeAt(index));
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).json();
}
