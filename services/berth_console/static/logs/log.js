// Shows a stretch of a log, and follows its end. A row is known by its place, and replaces those from that place on.

import { listen } from "/static/console.js";

const MAX_ROWS = 6000;
const MAX_CHARACTERS = 1_000_000;
const { job, run, at } = document.getElementById("log").dataset;
const [view, lines, status, empty, earlierButton, laterButton, endButton] = "view lines status empty earlier later end"
  .split(" ")
  .map((name) => document.getElementById(`log-${name}`));

let earlier = null; // The place before which there are more rows.
let characters = 0;
let wasAtEnd = false;
let width = view.offsetWidth; // As of the last resize that was dealt with.
let state = "following"; // Or "ended", or "paused" while the page lacks the log's end.
let stop = () => {};
let turn = 0; // An answer is dropped if the reader has asked for something else since.

const address = (what, query) => `/jobs/${job}/log/${what}?${new URLSearchParams({ run, ...query })}`;
const placeOf = (line) => line?.row.slice(0, 2).join(".") ?? "";
const isAtEnd = () => view.scrollHeight - view.scrollTop - view.clientHeight < 8;
const isOverfull = (rows = []) =>
  lines.childElementCount + rows.length > MAX_ROWS || rows.reduce((sum, row) => sum + row[2].length, characters) > MAX_CHARACTERS;

function make(row) {
  const [number, offset, text, isNote] = row;
  const line = Object.assign(document.createElement("div"), { row, textContent: text });
  if (isNote) line.className = "aside";
  if (!offset && number > 1) line.dataset.begins = number;
  characters += text.length;
  return line;
}

function drop(line) {
  characters -= line.row[2].length;
  line.remove();
}

function append(rows) {
  if (!rows.length) return;
  const [number, offset] = rows[0];
  for (let last; (last = lines.lastChild) && (last.row[0] - number || last.row[1] - offset) >= 0; ) drop(last);
  lines.append(...rows.map(make));
  while (isOverfull()) {
    drop(lines.firstChild);
    earlier = placeOf(lines.firstChild);
  }
}

function show(problem) {
  const words = { following: "Following", ended: "Complete", paused: "Paused" }[state];
  if (status.textContent !== (problem ?? words)) status.textContent = problem ?? words;
  empty.hidden = lines.hasChildNodes();
  empty.textContent = state === "following" ? "No output yet. It will appear here as the job writes it." : "There is no output.";
  earlierButton.hidden = !earlier;
  laterButton.hidden = state !== "paused";
  offerEnd();
}

function offerEnd() {
  wasAtEnd = isAtEnd() || (wasAtEnd && width !== view.offsetWidth); // Then the lines moved, and not the reader.
  endButton.hidden = state !== "paused" && wasAtEnd;
}

function settle(newState) {
  stop();
  state = newState;
  show();
}

function toEnd() {
  show();
  view.scrollTop = view.scrollHeight;
  offerEnd();
}

function follow(resumes) {
  stop();
  turn++;
  const isReading = () => resumes && !isAtEnd();
  stop = listen(() => address("stream", { from: resumes ? placeOf(lines.lastChild) : "" }), {
    last(reply) {
      if (isReading()) return settle("paused");
      while (lines.lastChild) drop(lines.lastChild);
      [earlier, resumes, state] = [reply.earlier, true, "following"];
      append(reply.rows);
      toEnd();
    },
    rows(rows) {
      const stays = isReading();
      if (stays && isOverfull(rows)) return settle("paused");
      append(rows);
      state = "following";
      stays ? show() : toEnd();
    },
    alive() {},
    end: () => settle("ended"),
    refused(problem) {
      settle("ended");
      status.textContent = "";
      empty.hidden = false;
      empty.textContent = problem[0].toUpperCase() + problem.slice(1);
    },
  });
}

async function ask(query, use) {
  const mine = ++turn;
  const reply = await fetch(address("rows", query))
    .then((response) => (response.status === 401 && location.reload(), response.json()))
    .catch(() => ({ problem: "There is no contact with the console. Try again." }));
  if (mine === turn) reply.problem ? show(reply.problem) : use(reply);
}

function holdingStill(line, change) {
  const top = line?.offsetTop;
  const scrolled = view.scrollTop;
  const focused = document.activeElement;
  change();
  show();
  if (line?.isConnected) view.scrollTop = scrolled + line.offsetTop - top;
  if (focused.hidden) view.focus({ preventScroll: true });
}

function showEarlier() {
  const before = earlier;
  return ask({ before }, (reply) => {
    if (before !== earlier) return;
    holdingStill(lines.firstChild, () => {
      lines.prepend(...reply.rows.map(make));
      earlier = reply.earlier;
      if (isOverfull()) settle("paused");
      while (isOverfull()) drop(lines.lastChild);
    });
  });
}

function showLater() {
  return ask({ from: placeOf(lines.lastChild) || at }, (reply) => {
    holdingStill(lines.lastChild?.previousSibling, () => {
      append(reply.rows);
      if (!reply.more) state = "following";
    });
    if (!reply.more) follow(true);
  });
}

earlierButton.onclick = showEarlier;
laterButton.onclick = showLater;
endButton.onclick = () => (state === "paused" ? follow(false) : toEnd(), view.focus());
view.addEventListener("scroll", offerEnd);
new ResizeObserver(() => {
  width = view.offsetWidth;
  wasAtEnd && state !== "paused" ? toEnd() : offerEnd(); // Lines wrap anew.
}).observe(view);
document.addEventListener("updated", () => state === "ended" && follow(true)); // The job may have been retried.

if (at) {
  [state, earlier] = ["paused", at];
  await showLater();
  const place = placeOf(lines.firstChild);
  await showEarlier();
  const found = [...lines.children].find((line) => placeOf(line) === place);
  found?.classList.add("found");
  if (found) view.scrollTop = found.offsetTop - view.clientHeight / 3;
} else {
  follow(false);
}
