/** The frame around the views: tabs, the step picker, the selection and the theme. */

import { render } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import type { Report } from "./data";
import { Diff } from "./diff";
import { duration } from "./format";
import { Graph } from "./graph";
import { Memory } from "./memory";
import { Modules } from "./modules";
import { Ops } from "./ops";
import { Overview } from "./overview";
import { readReport } from "./read";
import { isEmpty, type Selection } from "./selection";
import { Timeline } from "./timeline";

const VIEWS = { Overview, Timeline, Modules, Ops, Memory, Graph, Diff };
type Name = keyof typeof VIEWS;
const NAMES = Object.keys(VIEWS) as Name[];
const WHOLE_TRACE: Name[] = ["Overview", "Diff"];

const named = () => NAMES.find((name) => `#${name.toLowerCase()}` === location.hash) ?? "Overview";

function App({ report }: { report: Report }) {
  const [view, setView] = useState(named);
  const [stepIndex, setStepIndex] = useState(report.opening_step);
  const [selection, select] = useState<Selection>({});
  const [dark, setDark] = useState(matchMedia("(prefers-color-scheme: dark)").matches);
  // Before the views draw, since the canvas reads its colours from the page.
  document.documentElement.dataset.theme = dark ? "dark" : "light";

  useLayoutEffect(() => {
    window.addEventListener("hashchange", () => setView(named()));
    window.addEventListener("keydown", (event) => {
      if (
        event.target instanceof HTMLInputElement ||
        event.ctrlKey ||
        event.metaKey ||
        event.altKey
      )
        return;
      const numbered = NAMES[Number(event.key) - 1];
      if (numbered) location.hash = numbered.toLowerCase();
      if (event.key === "Escape") select({});
      if (event.key === "[") setStepIndex((index) => Math.max(index - 1, 0));
      if (event.key === "]") setStepIndex((index) => Math.min(index + 1, report.steps.length - 1));
      if (event.key === "/") {
        document.querySelector<HTMLElement>("input[type=search]")?.focus();
        event.preventDefault();
      }
    });
  }, []);
  useLayoutEffect(() => void performance.mark("drawn"), []);

  const View = VIEWS[view];
  return (
    <>
      <header class="top">
        <h1 title={report.title}>
          <span>stepstats</span> {report.title}
        </h1>
        <nav>
          {NAMES.map((name, index) => (
            <a
              key={name}
              href={`#${name.toLowerCase()}`}
              title={`Key ${index + 1}`}
              aria-current={name === view ? "page" : undefined}
            >
              {name}
            </a>
          ))}
        </nav>
        <div class="tools">
          <select
            aria-label="Step"
            title="Keys [ and ]"
            hidden={WHOLE_TRACE.includes(view)}
            value={stepIndex}
            onChange={(event) => setStepIndex(Number(event.currentTarget.value))}
          >
            {report.steps.map((step, index) => (
              <option key={index} value={index}>
                {report.summary.ranks > 1 ? `Rank ${step.rank}, step` : "Step"} {step.step} ·{" "}
                {duration(step.length_ns)}
              </option>
            ))}
          </select>
          <button type="button" onClick={() => setDark(!dark)}>
            {dark ? "Light" : "Dark"} theme
          </button>
        </div>
      </header>
      <main>
        <View
          key={stepIndex}
          report={report}
          step={report.steps[stepIndex]}
          selection={selection}
          select={select}
        />
        {report.thinned.length > 0 && (
          <p class="hint" id="thinned">
            Thinned to stay quick: {report.thinned.join(". Also, ")}.
          </p>
        )}
      </main>
      {!isEmpty(selection) && (
        <div class="selection" role="status">
          Chosen in every view:{" "}
          <b>{[selection.op, selection.module].filter(Boolean).join(" in ")}</b>
          <button type="button" title="Escape" onClick={() => select({})}>
            Clear
          </button>
        </div>
      )}
    </>
  );
}

readReport().then((report) => {
  const root = document.getElementById("app");
  root?.replaceChildren();
  if (root) render(<App report={report} />, root);
});
