// Names of files and classes are users' text, so they reach the page only through `textContent`.
"use strict";

const $ = (id) => document.getElementById(id);
let token = "";
let lastFile = null;
let inFlight = null;

function say(text, isProblem = false) {
  $("status").textContent = text;
  $("status").classList.toggle("problem", isProblem);
}

async function ask(path, options = {}) {
  // A header holds bytes, so the token goes in as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(token));
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${bytes}` } : {} });
  $("login").hidden = response.status !== 401;
  if (response.ok) return response.json();
  if (response.status === 401) throw new Error(token ? "That is not the server's token." : "Enter the token first.");
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).detail : `The server answered ${response.status}. See its log.`);
}

function explain(error) {
  return error instanceof TypeError ? "The server cannot be reached, or the file cannot be read." : error.message;
}

async function describeModel() {
  try {
    const { categories, warning } = await ask("v1/model");
    $("classes").textContent = $("classes").title = categories.map((category) => category.name).join(", ");
    say(warning, Boolean(warning));
    if (lastFile) segment(lastFile);
  } catch (error) {
    say(explain(error), true);
  }
}

async function segment(file) {
  if (!file) return;
  inFlight?.abort(); // or a slow answer could replace a newer one
  const { signal } = (inFlight = new AbortController());
  lastFile = file;
  $("result").hidden = true;
  say(`Segmenting ${file.name}…`);
  try {
    show(await ask("page/segment", { method: "POST", body: file, signal }), file.name);
  } catch (error) {
    if (!signal.aborted) say(`${file.name}: ${explain(error)}`, true);
  }
}

function offer(id, content, type, name) {
  URL.revokeObjectURL($(id).href);
  $(id).download = name;
  return ($(id).href = URL.createObjectURL(new Blob([content], { type })));
}

function show(answer, name) {
  const { width, height, segments } = JSON.parse(answer.json);
  const stem = name.replace(/\.[^.]*$/, "");
  const picture = Uint8Array.from(atob(answer.overlay), (character) => character.charCodeAt(0));
  $("overlay").src = offer("save-overlay", picture, "image/jpeg", `${stem}-overlay.jpg`);
  offer("save-csv", `\ufeff${answer.csv}`, "text/csv", `${stem}.csv`); // the mark tells Excel that it is UTF-8
  offer("save-json", answer.json, "application/json", `${stem}.json`);

  const counts = new Map();
  for (const each of segments) if (each.isthing) counts.set(each.name, (counts.get(each.name) ?? 0) + 1);
  $("counts").textContent = [...counts].map(([kind, count]) => `${kind}: ${count}`).join(", ") || "No objects";

  const parts = new Map(segments.map((each) => [each.id, (each.whole ?? each).polygons]));
  $("marks").setAttribute("viewBox", `0 0 ${width} ${height}`);
  $("rows").replaceChildren();
  mark([]);
  for (const each of answer.rows.sort((a, b) => b.isthing - a.isthing)) {
    const row = $("rows").insertRow();
    const ofThing = (name, digits) => (each.isthing ? each[name].toFixed(digits) : "");
    const sizes = [each.area, ofThing("length", 1), ofThing("width", 1)];
    const cells = [each.segment_id, each.class, ofThing("score", 2), ...sizes];
    for (const cell of cells) row.insertCell().textContent = cell;
    row.onpointerenter = () => mark(parts.get(each.segment_id));
    row.onpointerleave = () => mark([]);
  }
  $("result").hidden = false;
  say(`${name}, ${width} × ${height} pixels`);
}

function mark(polygons) {
  const rings = polygons.flatMap((polygon) => [polygon.outer, ...polygon.holes]);
  $("mark").setAttribute("d", rings.map((ring) => `M${ring.join(" ")}Z`).join(""));
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  token = $("token").value.trim();
  describeModel();
};
$("file").onchange = () => {
  segment($("file").files[0]);
  $("file").value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => segment(event.clipboardData.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  const { files } = event.dataTransfer;
  if (files.length === 1) segment(files[0]);
  else say("Drop one image file. For many, use `upsnet predict`.", true);
};
describeModel();
