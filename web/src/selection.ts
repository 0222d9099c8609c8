/** The module or op that is chosen in every view at once. */

import type { Report, Step } from "./data";

export interface Selection {
  module?: string;
  op?: string;
}

export interface ViewProps {
  report: Report;
  step: Step;
  selection: Selection;
  select: (selection: Selection) => void;
}

/** Whether `name` is `module` or one of its submodules. */
export const within = (name: string, module: string) =>
  name.startsWith(module) && (name.length === module.length || "./".includes(name[module.length]));

export const isEmpty = (selection: Selection) => !selection.module && !selection.op;

/** Work outside any module goes by its phase, as in the module tree. */
export const moduleName = (module: string | null, phase: string | null) =>
  module ??
  (phase && ["optimizer", "data", "communication"].includes(phase) ? `(${phase})` : "(no module)");

export function matches(
  selection: Selection,
  item: { module: string | null; op: string | null; phase: string | null },
) {
  const inModule =
    !selection.module || within(moduleName(item.module, item.phase), selection.module);
  return inModule && (!selection.op || item.op === selection.op);
}

/** The modules that hold the selection: the chosen one, or all in which the chosen op runs. */
export function chosenModules(selection: Selection, step: Step): string[] {
  if (selection.module) return [selection.module];
  const rows = step.ops.filter((row) => row.op === selection.op);
  return [...new Set(rows.map((row) => moduleName(row.module, row.phase)))];
}
