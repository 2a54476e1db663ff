// The list of rows, and the failures by their cause.

const ROW_FILTERS = ["outcome", "cause", "cell", "media", "rows", "rows-page"];
const OPEN_CAUSES = 3;

function readRows(sent) {
  const table = { ...sent, axes: readAxes(sent.axes, sent.id.length), place: new Map(sent.id.map((id, at) => [id, at])) };
  for (const name of ["state", "note", "cause", "attempt", "command", "files"]) table[name] = sent[name] && decoded(sent[name], sent.id.length);
  return table;
}

const rowLink = (id, key = "") => link({ row: id }, `${key} row ${id}`, id);
const stateWords = (state) => state.replaceAll("_", " ");

// Leads to the list of rows with these filters, and no others.
function rowsLink(filters, key, words) {
  const names = [...ROW_FILTERS, ...rows.axes.map(({ name }) => `rows.${name}`)];
  return link({ ...Object.fromEntries(names.map((name) => [name, ""])), ...filters }, key, words, "rows");
}

const isMedia = ([, kind]) => kind === "video" || kind === "image";

function mediaWords(files) {
  const number = (kind) => files.filter((file) => file[1] === kind).length;
  return ["video", "image"].filter(number).map((kind) => count(number(kind), kind)).join(" and ");
}

// The rows that a cell, a cause or the note on media has led to, and the words for them.
function rowSubset() {
  const all = range(rows.id.length);
  if (chosen("cell")) {
    const cell = scores.line.findIndex((_, each) => cellName(each) === chosen("cell"));
    if (cell < 0) return [[], `The table has no cell ${chosen("cell")}.`];
    // A live table may name new rows just before they arrive.
    return [scores.rows[cell].filter((at) => at < all.length), `The rows that ${chosen("cell")} ${scores.about[cell][3] ? "is made of" : "lacks"}.`];
  }
  if (chosen("cause")) return [all.filter((at) => String(rows.cause[at]) === chosen("cause")), "The rows with one cause of failure."];
  if (chosen("media") && rows.files) return [all.filter((at) => rows.files[at].some(isMedia)), "The rows with videos or images."];
  return [all, ""];
}

const rowColumn = (key) => ({ name: "Row", value: (at) => rows.id[at], cell: (at) => element("td", {}, element("div", {}, rowLink(rows.id[at], key))) });
const outcomeColumn = () => ({ name: "Outcome", value: (at) => rows.state[at], cell: (at) => element("td", { className: rows.state[at] }, stateWords(rows.state[at])) });

function drawRows() {
  const { id, state, note, attempt, files, axes } = rows;
  const [subset, words] = rowSubset();
  fill(byId("row-subset"), words && [words, " ", rowsLink({}, "all", "Show all rows")]);
  const text = (at) => [id[at], state[at], note[at], attempt?.[at]?.[0], ...axes.map(({ values }) => values[at])].join(" ");
  const byState = Map.groupBy(narrowed(subset, "rows.", axes, "rows", text), (at) => state[at]);
  const outcomes = [...byState].map(([name, own]) => [name, `${stateWords(name)} (${whole(own.length)})`]).sort();
  const controls = [{ name: "outcome", label: "Outcome", options: [["", "all"], ...outcomes] }, ...axisControls("rows.", axes)];
  showControls(byId("row-controls"), [...controls, { name: "rows", label: "Search rows" }], { "rows-page": "" });
  const shown = chosen("outcome") ? (byState.get(chosen("outcome")) ?? []) : [...byState.values()].flat().sort((a, b) => a - b);

  const time = (name, ticks) => ({
    name,
    numeric: true,
    value: (at) => ticks[at],
    cell: (at) => element("td", { className: "number" }, ticks[at] === null ? "" : clock(ticks[at] / run.time.ticks)),
  });
  const columns = present([
    rowColumn(),
    outcomeColumn(),
    note.some(Boolean) && { name: "Note", value: (at) => note[at], cell: (at) => element("td", { className: "note" }, element("div", {}, note[at])) },
    run.media && { name: "Media", value: (at) => mediaWords(files[at]) },
    axes.map(({ name, values }) => ({ name, value: (at) => values[at] })),
    attempt && [{ name: "Pool", value: (at) => attempt[at]?.[0] ?? "" }, { name: "Attempt", value: (at) => attempt[at]?.[1] ?? null }],
    run.time && [time("Start", rows.start), time("Time", rows.length)],
  ]);
  showListing(byId("rows").querySelector(".listing"), "rows", shown, columns, 1, 25);
}

function drawFailures() {
  const { causes, more } = run.failures;
  const fold = (cause, at) =>
    element(
      "details",
      { open: at < OPEN_CAUSES },
      element(
        "summary",
        { key: `cause ${cause.number}` },
        element("span", { className: cause.outcome }, `${count(cause.count, "row")} ${cause.outcome}`),
        " ",
        element("b", { title: cause.class }, cause.words),
        " ",
        cause.error,
      ),
      cause.excerpt && [quiet(`From the log of ${cause.excerpt_of}:`), element("pre", {}, cause.excerpt)],
      element(
        "p",
        { className: "links" },
        cause.rows.map((id) => rowLink(id, "failed")),
        cause.count > cause.rows.length && rowsLink({ cause: cause.number }, `all ${cause.number}`, `all ${whole(cause.count)} rows`),
      ),
    );
  fill(byId("failures").lastElementChild, causes.map(fold), more > 0 && quiet(`${count(more, "more cause")} can be found under Rows.`));
}
