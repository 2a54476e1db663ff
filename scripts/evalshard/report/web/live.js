// Follows a run through the server of `evalshard view`. view/board.py describes what it sends.

const POLL_MS = 700, MOST_LATEST = 1000, LATEST_ON_A_PAGE = 5;
const LONG_REST_MS = 5000;
// How long the server is left alone after it took this long to catch up with the table. It may share its machine.
const restAfter = (ms) => Math.min(9 * ms, Math.max(ms, LONG_REST_MS));
// `since` counts the rows' changes that the page has. `held` names its table, and counts the changes to that.
let epoch, since, held, tableDue = 0, openRow = {};

async function ask(what, query = {}) {
  const reply = await fetch(`${what}?${new URLSearchParams(query)}`);
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

function tell(error) {
  const lost = "The viewer does not answer, so this page may be out of date. Are evalshard view and its tunnel still running?";
  byId("connection").hidden = !error;
  byId("connection").textContent = error instanceof TypeError ? lost : (error?.message ?? "");
}

server = {
  // The row's details, or nothing until they have arrived.
  details(id) {
    if (openRow.id !== id) {
      openRow = { id };
      askForRow();
    }
    return openRow.details;
  },
};

async function askForRow() {
  const row = openRow;
  if (row.isAsking) return;
  row.isAsking = true;
  try {
    const version = rowVersion(row.id);
    Object.assign(row, { details: await ask("row", { id: row.id }), version });
    drawRowView();
  } catch (error) {
    tell(error);
  }
  row.isAsking = false;
}

const rowVersion = (id) => `${epoch} ${rows.state[rows.place.get(id)]}`;

function addCell([at, line, labels, original, curve, step]) {
  scores.lines = Math.max(scores.lines, line + 1);
  scores.axes.forEach((axis, place) => setLabel(axis, line, labels[place]));
  [scores.line[at], scores.column[at], scores.measure[at]] = [line, scores.column[original], scores.measure[original]];
  if (curve === null) return;
  const { steps, cells } = scores.curves[curve], place = steps.findLastIndex((each) => each < step) + 1;
  steps.splice(place, 0, step);
  cells.splice(place, 0, at);
}

function appendRow([id, axes]) {
  const at = rows.id.push(id) - 1, labels = new Map(Object.entries(axes));
  rows.place.set(id, at);
  for (const name of labels.keys()) {
    if (!rows.axes.some((axis) => axis.name === name)) rows.axes.push({ name, distinct: [""], values: Array(at).fill("") });
  }
  for (const axis of rows.axes) setLabel(axis, at, labels.get(axis.name) ?? "");
}

// Takes the cells and trends that have changed in the page's table. Returns whether there were any.
function takePatch({ table, patched, added, cells, trends }) {
  if (table !== held.table) return false;
  held.patched = patched;
  // Two replies may both bring a new cell.
  const fresh = added.filter(([at]) => at >= scores.line.length);
  fresh.forEach(addCell);
  if (fresh.length) indexScores(scores);
  for (const [at, ...values] of cells) [scores.value[at], scores.interval[at], scores.about[at], scores.rows[at]] = values;
  for (const [at, trend] of trends) scores.curves[at].trend = trend;
  return cells.length + trends.length > 0;
}

// `run.latest` has the scores of the rows that have ended while the page was open, in words, the oldest first.
function takeResults(results) {
  for (const [at, words] of results) words ? run.latest.set(at, words) : run.latest.delete(at);
  for (const at of [...run.latest.keys()].slice(0, -MOST_LATEST)) run.latest.delete(at);
}

async function askForTable() {
  const [began, asked] = [performance.now(), epoch];
  tableDue = Infinity;
  try {
    const reply = await ask("table", held);
    if (asked === epoch && reply.epoch === epoch) {
      if (reply.scores) [scores, held] = [readScores(reply.scores), { table: reply.table }];
      scores.lagging = restAfter(performance.now() - began) >= LONG_REST_MS;
      run.decision = reply.decision;
      showIdentities(reply.identities);
      if (takePatch(reply) || reply.scores || reply.decision) draw();
    }
  } catch (error) {
    tell(error);
  }
  tableDue = performance.now() + restAfter(performance.now() - began);
}

async function update() {
  const changes = epoch && (await ask("changes", { epoch, since, rows: rows.id.length, ...held }));
  if (!changes || changes.epoch !== epoch) {
    const data = await ask("data");
    [epoch, since, held] = [data.epoch, data.since, { table: data.table ?? "" }];
    showRun(data);
    if (takePatch(data)) draw();
  } else if (changes.progress) {
    since = changes.since;
    changes.appended.forEach(appendRow);
    for (const [at, ...values] of changes.rows) [rows.state[at], rows.note[at], rows.cause[at]] = values;
    takeResults(changes.results);
    Object.assign(run, { head: changes.head, progress: changes.progress, failures: changes.failures ?? run.failures });
    if (takePatch(changes) || changes.rows.length) draw();
    else [drawHead, drawJobs].forEach((part) => part());
    if (changes.behind && performance.now() > tableDue) askForTable();
  }
  const { id, version } = openRow;
  if (id === chosen("row") && (version !== rowVersion(id) || /running|queued/.test(rows.state[rows.place.get(id)]))) askForRow();
}

function progressBar() {
  const counts = run.progress.counts.filter(([, number]) => number);
  const part = ([state, number]) => element("span", { className: state, style: `flex-grow: ${number}` });
  const words = ([state, number]) => rowsLink({ outcome: state }, `count ${state}`, element("span", { className: `key ${state}` }, `${whole(number)} ${state}`));
  return [element("div", { className: "progress" }, counts.map(part)), element("p", { className: "links" }, counts.map(words))];
}

// A result shows here at once, even if the table must be laid out again to hold it.
function drawLatest() {
  const words = (at) => run.latest.get(at);
  const columns = [rowColumn("latest"), { name: "Scores", value: words, cell: (at) => element("td", { className: "note" }, element("div", {}, words(at))) }, outcomeColumn()];
  showListing(byId("latest").querySelector(".listing"), "latest", [...run.latest.keys()].reverse(), columns, 1, LATEST_ON_A_PAGE);
}

function drawJobs() {
  const { jobs, more, unsent } = run.progress;
  const job = ({ name, where, state, services, running }) =>
    element(
      "div",
      { className: "job" },
      element("p", {}, element("b", {}, name), ` ${state} `, element("small", {}, where)),
      services.map(([words, log]) => element("p", {}, words, " ", log && fileLink(log))),
      element("p", { className: "links" }, running.map(([id, time]) => element("span", {}, rowLink(id, "running"), ` ${time}`))),
    );
  fill(byId("jobs").lastElementChild, jobs.map(job), more > 0 && quiet(`And ${count(more, "more job")}.`), unsent && quiet(unsent));
}

(async () => {
  for (;;) {
    await update().then(() => tell(null), tell);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
})();
