// The table of resident tensors.

import { byId, bytes, count, problem, quiet, show, sizes, table } from "./view.js";

export function showTensors({ tensors, not_loaded: notLoaded = [] }) {
  const columns = [
    ["Name", (row) => row.name],
    ["Lives on", (row) => row.location.join(", ")],
    ["Shape", (row) => sizes(row.shape)],
    ["Dtype", (row) => row.dtype],
    ["Size", (row) => bytes(row.bytes), "number"],
    ["Version", (row) => row.version, "number"],
  ];
  const total = tensors.reduce((sum, row) => sum + row.bytes, 0);
  const largestFirst = [...tensors].sort((a, b) => b.bytes - a.bytes);
  const caption = `${count(tensors.length)} in all, of ${bytes(total)}`;
  show(
    byId("tensors"),
    tensors.length
      ? table(caption, columns, largestFirst, { name: "tensors", key: (row) => row.name })
      : quiet("There are none. PUT /tensors/NAME stores one."),
    notLoaded.map((row) => problem(`${row.name} is not loaded: ${row.error}`)),
  );
}
