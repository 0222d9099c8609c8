/** Small pieces that several views share. */

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { count, sentence, share } from "./format";

export function Card(props: {
  title: string;
  hint?: string;
  tools?: ComponentChildren;
  children: ComponentChildren;
}) {
  return (
    <section class="card">
      <header>
        <div>
          <h2>{props.title}</h2>
          {props.hint && <p class="hint">{props.hint}</p>}
        </div>
        {props.tools && <div class="tools">{props.tools}</div>}
      </header>
      {props.children}
    </section>
  );
}

export function Missing(props: { what: string; how: string }) {
  return (
    <section class="card missing">
      <h2>No {props.what} in this report</h2>
      <p>
        {sentence(props.how)
          .split("`")
          .map((part, index) => (index % 2 ? <code key={part}>{part}</code> : part))}
      </p>
    </section>
  );
}

export const Inferred = () => (
  <span class="badge" title="Estimated, not measured">
    inferred
  </span>
);

export function Choice<T extends string>(props: {
  label: string;
  options: readonly T[];
  value: T;
  set: (value: T) => void;
}) {
  return (
    <fieldset class="choice" aria-label={props.label}>
      {props.options.map((option) => (
        <button
          key={option}
          type="button"
          aria-pressed={option === props.value}
          onClick={() => props.set(option)}
        >
          {option[0].toUpperCase() + option.slice(1)}
        </button>
      ))}
    </fieldset>
  );
}

export interface Slice {
  name: string;
  value: number;
  colour: string;
  text?: string;
}

export function Legend(props: { slices: Omit<Slice, "value">[]; children?: ComponentChildren }) {
  return (
    <ul class="legend">
      {props.slices.map((slice) => (
        <li key={slice.name}>
          <i style={{ background: slice.colour }} />
          {slice.name} {slice.text && <b>{slice.text}</b>}
        </li>
      ))}
      {props.children}
    </ul>
  );
}

/** Parts of a whole as one bar, with a legend that gives each part's share. */
export function Split(props: { slices: Slice[] }) {
  const slices = props.slices.filter((slice) => slice.value > 0);
  const whole = slices.reduce((sum, slice) => sum + slice.value, 0);
  return (
    <>
      <div class="split">
        {slices.map((slice) => (
          <span
            key={slice.name}
            title={slice.name}
            style={{ flexGrow: slice.value / whole, background: slice.colour }}
          />
        ))}
      </div>
      <Legend
        slices={slices.map((slice) => ({
          ...slice,
          text: slice.text ?? share(slice.value, whole),
        }))}
      />
    </>
  );
}

export interface Column<Row> {
  title: string;
  /** What to sort by. A column in which every row has null is left out. */
  value: (row: Row) => string | number | null;
  show?: (row: Row) => ComponentChildren;
  /** Names share the width that figures leave, in these proportions. */
  grow?: number;
}

export function Table<Row>(props: {
  rows: Row[];
  columns: Column<Row>[];
  limit?: number;
  choose?: (row: Row) => void;
  isChosen?: (row: Row) => boolean;
}) {
  const [order, setOrder] = useState<{ title: string; sign: number } | null>(null);
  const [limit, setLimit] = useState(props.limit ?? 100);
  const columns = props.columns.filter((column) =>
    props.rows.some((row) => column.value(row) !== null),
  );
  const sorter = columns.find((column) => column.title === order?.title);
  const rows = useMemo(() => {
    if (!sorter || !order) return props.rows;
    return props.rows.toSorted((a, b) => {
      const [x, y] = [sorter.value(a), sorter.value(b)];
      if (x === null || y === null) return Number(x === null) - Number(y === null);
      return order.sign * (x < y ? -1 : x > y ? 1 : 0);
    });
  }, [props.rows, order]);
  const growth = columns.reduce((sum, column) => sum + (column.grow ?? 0), 0);
  const sort = (column: Column<Row>) =>
    setOrder({
      title: column.title,
      sign: column === sorter && order ? -order.sign : column.grow ? 1 : -1,
    });
  return (
    <>
      <table>
        <thead>
          <tr>
            {columns.map((column) => (
              <th
                key={column.title}
                class={column.grow ? "name" : "figure"}
                style={column.grow ? { width: `${(column.grow / growth) * 90}%` } : {}}
                aria-sort={
                  column === sorter && order
                    ? order.sign > 0
                      ? "ascending"
                      : "descending"
                    : undefined
                }
              >
                <button type="button" onClick={() => sort(column)}>
                  {column.title}
                </button>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.slice(0, limit).map((row, index) => (
            <tr
              key={index}
              class={props.isChosen?.(row) ? "chosen" : ""}
              tabIndex={props.choose ? 0 : undefined}
              onClick={() => props.choose?.(row)}
              onKeyDown={(event) => event.key === "Enter" && props.choose?.(row)}
            >
              {columns.map((column) => (
                <td
                  key={column.title}
                  class={column.grow ? "name" : "figure"}
                  title={String(column.value(row) ?? "")}
                >
                  {column.show ? column.show(row) : (column.value(row) ?? "–")}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
      {rows.length > limit && (
        <button type="button" class="more" onClick={() => setLimit(limit * 5)}>
          Show more ({count(rows.length - limit)} left)
        </button>
      )}
    </>
  );
}

/** A long dotted name or path, which keeps its end when it does not fit. */
export const Tail = (props: { text: string | null }) => (
  <span class="tail">
    <bdi>{props.text ?? "–"}</bdi>
  </span>
);

/** An element's width, kept up to date. */
export function useWidth() {
  const ref = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(0);
  useLayoutEffect(() => {
    const measure = () => setWidth(ref.current?.clientWidth ?? 0);
    measure();
    window.addEventListener("resize", measure);
    return () => window.removeEventListener("resize", measure);
  }, []);
  return [ref, width] as const;
}

export function Figure(props: { label: string; value: string; note: string; inferred?: boolean }) {
  return (
    <div class="card">
      <p class="hint">{props.label}</p>
      <p class="big">
        {props.value} {props.inferred && <Inferred />}
      </p>
      <p class="hint">{props.note}</p>
    </div>
  );
}
