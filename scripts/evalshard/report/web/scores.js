// The scores: which is best, whether it is improving, the charts and the table. score_data.py describes the data.

const RANKS_ON_A_PAGE = 10, MOST_LEGEND_ENTRIES = 12;
const headed = (axis, label) => (isNumber(label) || /^(true|false)$/i.test(label) ? `${axis}=${label}` : label);

function readScores(sent) {
  const table = { ...sent, axes: readAxes(sent.down, sent.lines), sentMeasures: sent.measures };
  for (const name of ["column", "measure", "interval", "about", "rows"]) table[name] = decoded(sent[name], sent.line.length);
  return indexScores(table);
}

// A measure is a set of cells that can be compared. Its name is made of the labels that they share, and a cell's name of the others.
function indexScores(table) {
  table.cellAt = new Map(table.line.map((line, cell) => [line * table.columns.length + table.column[cell], cell]));
  const labels = (cell) => [
    ...table.axes.map(({ name, values }) => headed(name, values[table.line[cell]])),
    ...table.columns[table.column[cell]][1],
  ];
  const varies = (cells) => {
    const first = labels(cells[0]), found = first.map(() => false);
    for (const cell of cells) labels(cell).forEach((label, at) => (found[at] ||= label !== first[at]));
    return found;
  };
  const words = (parts) => [...new Set(parts.filter(Boolean))].join(" · ");
  const measures = [...Map.groupBy(range(table.line.length), (cell) => table.measure[cell])].map(([number, cells]) => {
    const own = varies(cells), first = labels(cells[0]);
    const label = (cell) => words(labels(cell).filter((_, at) => own[at])) || words(first);
    return { ...table.sentMeasures[number], number, cells, label, name: words(first.filter((_, at) => !own[at])) };
  });
  table.measures = measures.filter((each) => each.metric).sort((a, b) => b.average - a.average || (a.better === "neither") - (b.better === "neither"));
  table.averaged = new Set(measures.flatMap((each) => (each.average && table.rivals ? each.cells : [])));
  return table;
}

const valueText = (cell) => (scores.value[cell] === null ? "missing" : brief(scores.value[cell]));
const withInterval = (cell) => `${valueText(cell)} ${scores.about[cell][0]}`.trim();
const mayWin = (cell) => scores.about[cell][5];

function drawScores() {
  const { lines, axes, columns } = scores;
  const warnings = scores.warnings.filter((each) => !(server && each.startsWith("Provisional")));
  const none = !lines && !warnings.length && quiet(run.progress ? "No row has left scores yet." : "No row left scores in a known format.");
  fill(byId("score-warnings"), warnings.map((each) => element("p", { className: "stage" }, each)), none);
  byId("scored").hidden = !lines;
  if (!lines) return;
  const cellAt = (line, column) => scores.cellAt.get(line * columns.length + column);
  const text = (line) => {
    const cells = columns.map(([name], column) => [name, cellAt(line, column)]).filter(([, cell]) => cell !== undefined);
    return [...axes.map(({ values }) => values[line]), ...cells.map(([name, cell]) => `${name} ${scores.about[cell][4]}`)].join(" ");
  };
  const shown = narrowed(range(lines), "scores.", axes, "scores", text);
  const isShown = new Uint8Array(lines);
  for (const line of shown) isShown[line] = 1;
  const fits = (cell) => isShown[scores.line[cell]];
  const offered = scores.measures.filter((each) => each.cells.some(fits));
  const measure = offered.find((each) => each.name === chosen("measure")) ?? offered[0];
  const options = offered.slice(0, MOST_OPTIONS).map(({ name }) => [name, name]);
  const controls = [{ name: "measure", label: "Score", options, value: measure?.name ?? "" }, ...axisControls("scores.", axes)];
  showControls(byId("score-controls"), [...controls, { name: "scores", label: "Search scores" }], { "scores-page": "", "ranking-page": "" });
  byId("score-charts").hidden = byId("answers").hidden = !measure;
  if (measure) drawMeasure(measure, fits);

  const sheet = !run.progress && [" The scores of each row are in ", fileLink("scores.csv"), "."];
  const [marks, untested] = scores.legend, hasUntested = scores.about.some(([interval, , , complete]) => complete && !interval);
  const legend = scores.about.some(([, , mark]) => mark) && ` ${marks}${hasUntested ? ` ${untested}` : ""}`;
  fill(byId("caption"), scores.caption, legend, sheet, scores.lagging && " In a run this large, new columns, marks and cells of very many rows follow after a while. Latest results has each row at once.");
  const isAverage = (column) => scores.averaged.has(cellAt(0, column));
  const scoreColumns = range(columns.length)
    .sort((a, b) => isAverage(b) - isAverage(a))
    .map((column) => ({
      name: columns[column][0],
      numeric: true,
      value: (line) => scores.value[cellAt(line, column)] ?? null,
      cell: (line) => scoreCell(cellAt(line, column)),
    }));
  const names = axes.map(({ name, values }) => ({ name, value: (line) => values[line] }));
  showListing(byId("scores").querySelector(".listing"), "scores", shown, [...names, ...scoreColumns], names.length, 20);
}

// A cell's place changes as the table of a live run grows, so an address names it by its labels.
const cellName = (cell) =>
  [...scores.axes.map(({ name, values }) => headed(name, values[scores.line[cell]])), scores.columns[scores.column[cell]][0]].filter(Boolean).join(" · ");

function scoreCell(cell) {
  if (cell === undefined) return element("td", { className: "number quiet", title: "No row gave this score" }, "–");
  const [interval, basis, mark, complete, remark] = scores.about[cell];
  const toRows = (words) => (scores.rows[cell].length ? rowsLink({ cell: cellName(cell) }, `cell ${cell}`, words) : words);
  return element(
    "td",
    { className: complete ? "number" : "number incomplete" },
    element(mark === "best" ? "b" : mark === "tied" ? "u" : "span", {}, valueText(cell)),
    element("small", {}, interval),
    element("small", {}, complete ? toRows(basis) : basis),
    remark && element("small", { className: "remark" }, complete ? remark : toRows(remark)),
  );
}

function drawMeasure(measure, fits) {
  const { value } = scores, sign = measure.better === "lower" ? -1 : 1;
  const ranked = measure.cells.filter(fits);
  if (scores.rivals) ranked.sort((a, b) => (value[a] === null) - (value[b] === null) || mayWin(b) - mayWin(a) || sign * (value[b] - value[a]));
  const best = scores.rivals && measure.better !== "neither" && ranked.length > 1 && mayWin(ranked[0]) ? ranked[0] : undefined;
  const curves = scores.curves.filter(({ cells }) => cells.some((cell) => scores.measure[cell] === measure.number && fits(cell)));
  const leading = curves.find(({ cells }) => cells.includes(best)) ?? (curves.length === 1 ? curves[0] : undefined);
  const name = curveNames(curves);
  fill(
    byId("answers"),
    best !== undefined && bestFigure(measure, ranked),
    leading?.trend && figure(curves.length > 1 ? `Trend of ${name(leading)}` : "Trend", ...leading.trend),
  );

  const point = (cell) => ({ value: value[cell], ends: scores.interval[cell], complete: mayWin(cell), best: cell === best });
  const direction = { higher: "; higher is better", lower: "; lower is better", neither: "" }[measure.better];
  fill(byId("ranking").firstChild, element("b", {}, measure.name), direction);
  const page = paged(byId("ranking").querySelector(".pager"), "ranking-page", ranked, RANKS_ON_A_PAGE);
  const words = (cell) => (mayWin(cell) || value[cell] === null ? valueText(cell) : `${valueText(cell)} (incomplete)`);
  showRanking(byId("score-chart"), page.map((cell) => ({ ...point(cell), label: measure.label(cell), words: words(cell) })));

  byId("curve").hidden = !curves.length;
  const drawn = curves.map((curve) => ({
    points: curve.cells.map((cell, at) => ({
      ...point(cell),
      step: curve.steps[at],
      words: `${name(curve)} ${scores.x} ${curve.steps[at]}\n${withInterval(cell)}\n${scores.about[cell][1]} ${scores.about[cell][4]}`.trim(),
    })),
  }));
  const root = byId("curve-chart"), contents = JSON.stringify(drawn);
  if (curves.length && root.contents !== contents) curveChart(root, drawn, scores.x);
  root.contents = contents;
  fill(byId("curve").firstChild, element("b", {}, measure.name), ` over ${scores.x}`);
  const entry = (curve, at) => element("span", {}, element("span", { style: `color: ${shade(at)}` }, "● "), name(curve));
  const unnamed = curves.length - MOST_LEGEND_ENTRIES;
  fill(byId("curve").lastChild, curves.length > 1 && curves.slice(0, MOST_LEGEND_ENTRIES).map(entry), unnamed > 0 && `and ${whole(unnamed)} more`);
}

// Names a curve by the labels that tell it from the others.
function curveNames(curves) {
  const shared = curves[0]?.labels.filter((label) => curves.every(({ labels }) => labels.includes(label)));
  return ({ labels }) => labels.filter((label) => !shared.includes(label)).join(" · ");
}

function bestFigure(measure, [best, ...others]) {
  const mark = (cell) => scores.about[cell][2];
  const [rivals, unfinished] = [others.filter(mayWin), others.filter((cell) => !mayWin(cell))];
  const level = rivals.filter(mark);
  // The marks are those of the whole table, so they say nothing of a cell that is only the best of those shown.
  let standing = rivals.length > 0 && `Next: ${measure.label(rivals[0])}, with ${valueText(rivals[0])}.`;
  if (mark(best) === "best" && level.length) {
    standing = `Not significantly better than ${level.length > 1 ? count(level.length, "other") : measure.label(level[0])}.`;
  }
  const rank = rivals.length ? `Best${run.progress ? " so far" : ""} of ${whole(rivals.length + 1)}` : "The only complete score";
  const title = `${rank} on ${measure.name}`;
  const left = unfinished.length > 0 && `Left out as incomplete: ${whole(unfinished.length)}.`;
  return figure(title, [element("span", { className: "winner" }, measure.label(best)), element("span", { className: "score" }, withInterval(best))], present([standing, left]).join(" "));
}
