// Draws the whole page from a run's data, which page_data.py describes, and from the reader's choices.

// `server` is set by live.js. Without it, this is report.html.
let run, scores, rows, server;
const OPEN_NOTES = 3, SHORT_NOTE = 180;

// Undoes `coded` in columns.py.
const decoded = ({ values, at }, size) => (at ? at.map((code) => values[code]) : values.length === 1 ? Array(size).fill(values[0]) : values);
const readAxes = (axes, size) => axes.map(([name, column]) => ({ name, distinct: [...column.values], values: decoded(column, size) }));

// Gives entry `at` its value on an axis.
function setLabel(axis, at, value) {
  axis.values[at] = value;
  if (!axis.distinct.includes(value)) axis.distinct.push(value);
}

function showRun(data) {
  run = { ...data, details: new Map(data.details), latest: new Map() };
  [scores, rows] = [readScores(data.scores), readRows(data.rows)];
  run.media = mediaWords(rows.files?.flatMap((files) => files.filter(isMedia)) ?? []);
  draw();
  showIdentities(data.identities);
  if (data.time) showTime(data.time, rows);
}

function showIdentities(identities) {
  fill(byId("identities").querySelector("dl"), pairs(identities.map(([name, value]) => [name, element("code", {}, value)])));
}

function draw() {
  if (!run) return;
  const shown = { decision: run.decision, scores: true, latest: run.latest.size, jobs: run.progress, failures: run.failures.causes.length, rows: true, time: run.time, identities: true };
  for (const entry of document.querySelectorAll("nav [data-section]")) {
    const { section } = entry.dataset;
    entry.hidden = byId(section).hidden = !shown[section];
    entry.onclick = (event) => (event.preventDefault(), goTo(section));
  }
  drawRowView();
  drawHead();
  if (run.decision) drawDecision();
  drawScores();
  if (run.latest.size) drawLatest();
  drawFailures();
  drawRows();
  if (run.progress) drawJobs();
}

function drawHead() {
  const { state, headline, status, stage, notes } = run.head;
  document.title = `${run.head.run}: ${run.progress ? headline : state}`;
  byId("run-name").textContent = run.head.run;
  byId("verdict").className = state;
  // A long note is folded, so that the scores stay on the first screen.
  const folded = (note) => element("details", {}, element("summary", { key: note.slice(0, SHORT_NOTE) }, `${note.slice(0, SHORT_NOTE / 2)}…`), note);
  const list = (some) => some.length > 0 && element("ul", {}, some.map((note) => element("li", {}, note.length > SHORT_NOTE ? folded(note) : note)));
  const further = notes.slice(OPEN_NOTES);
  fill(
    byId("verdict"),
    element("h1", {}, headline),
    element("p", {}, status, run.media && [" Rows left ", rowsLink({ media: "1" }, "media", run.media), "."]),
    run.progress && progressBar(),
    stage && element("p", { className: "stage" }, stage),
    list(notes.slice(0, OPEN_NOTES)),
    further.length > 0 && element("details", {}, element("summary", { key: "notes" }, count(further.length, "more note")), list(further)),
  );
}

addEventListener("resize", () => draw());
