// The table of models: each one's state, versions, place and traffic.

import { $, count, element, short } from "./common.js";

const MAX_ROWS = 100;
const FIRST_TICKED = 4;
const NUM_COLOURS = 4;
const TRAFFIC_HEADINGS = ["Requests", "Tokens/s", "First token", "Per token"];
const PLACES = [
  ["resident", "resident", "In the pool until its room is needed"],
  ["pinned", "demand pin", "Pinned by the controller, for as long as it is in demand"],
  ["pinned_by_operator", "operator pin", "Pinned by an operator, also across restarts"],
];

const rows = new Map();
let ticked = null;

// The ticked models and versions that are still there, in the table's order.
export function tickedModels(cards) {
  const models = cards.flatMap((card) => [card.id, ...card.versions.map(({ digest }) => versionName(card, digest))]);
  return models.filter((model) => ticked?.has(model));
}

export function showModels({ cards, replicas, traffic }) {
  if (cards.length) {
    const servable = cards.filter((card) => card.state !== "refused" && (card.digest || !card.reason));
    ticked ??= new Set(servable.slice(0, FIRST_TICKED).map((card) => card.id));
  }
  const headings = ["Model", ...replicas.map(({ id }) => id), ...(traffic ? TRAFFIC_HEADINGS : [])];
  $("columns").replaceChildren(...headings.map((heading) => element("th", { scope: "col" }, heading)));
  $("legend").hidden = !traffic;

  const places = replicas.map(placesOn);
  const wanted = $("filter").value.toLowerCase();
  const matching = cards.filter((card) => `${card.id} ${card.state}`.toLowerCase().includes(wanted));
  if (matching.length > MAX_ROWS) {
    const matters = ({ id, reason, targets }) =>
      Boolean(ticked.has(id) || reason || targets || places.some((place) => place.has(id)));
    matching.sort((a, b) => matters(b) - matters(a));
  }

  const shown = new Map();
  for (const card of matching.slice(0, MAX_ROWS)) {
    const row = rowOf(card);
    const cells = [...places.map((place) => placeBadge(card, place)), ...(traffic ? trafficTexts(card, traffic) : [])];
    while (row.node.cells.length > 1) row.node.deleteCell(-1);
    row.node.append(...cells.map((content, i) => labelledCell(headings[i + 1], content)));
    shown.set(card.id, row);
  }
  rows.clear();
  shown.forEach((row, name) => rows.set(name, row));

  const nodes = [...shown.values()].map(({ node }) => node);
  const body = $("models");
  if (nodes.length !== body.rows.length || nodes.some((node, i) => node !== body.rows[i])) {
    body.replaceChildren(...nodes);
  }
  $("more").hidden = matching.length <= MAX_ROWS;
  $("more").textContent = `${count(matching.length - MAX_ROWS, "more adapter")}. Filter by name to see them.`;
}

// A row's first cell is made anew only when its card changes, so it keeps the focus and a selection.
function rowOf(card) {
  const signature = JSON.stringify([card.state, card.reason, card.digest, card.versions, card.targets]);
  const old = rows.get(card.id);
  if (old?.signature === signature) return old;
  const isOpen = old?.node.querySelector("details")?.open ?? false;
  return { signature, node: element("tr", {}, cardCell(card, isOpen)) };
}

function cardCell(card, isOpen) {
  const state = card.parent ? card.state : "base";
  const badge = element("span", { className: `badge ${state}` }, state);
  const cell = element("th", { scope: "row" }, tickBox(card.id, card.id), " ", badge);
  if (card.digest && !card.targets) cell.append(" ", element("code", { title: card.digest }, short(card.digest)));
  if (card.reason) cell.append(element("p", { className: `reason ${state}` }, card.reason));
  if (card.targets) cell.append(...split(card));
  const isOnlyTheActive = card.versions.length === 1 && card.versions[0].digest === card.digest;
  if (card.versions.length && !isOnlyTheActive) cell.append(history(card, isOpen));
  return cell;
}

function tickBox(model, ...label) {
  const onchange = ({ target }) => (target.checked ? ticked.add(model) : ticked.delete(model));
  return element("label", {}, element("input", { type: "checkbox", checked: ticked.has(model), onchange }), ...label);
}

const versionName = (card, digest) => `${card.id}@${short(digest)}`;

function history(card, isOpen) {
  const items = card.versions.map(({ digest, created }) => {
    const when = new Date(created * 1000).toLocaleString([], { dateStyle: "short", timeStyle: "short" });
    const box = tickBox(versionName(card, digest), element("code", { title: digest }, short(digest)));
    return element("li", {}, box, " ", element("span", { className: "quiet" }, when));
  });
  const summary = element("summary", { className: "quiet" }, count(items.length, "version"));
  return element("details", { open: isOpen }, summary, element("ul", {}, ...items));
}

// A bar of the route's shares if it has several, and each target with its share.
function split(card) {
  const total = card.targets.reduce((sum, { weight }) => sum + weight, 0);
  const bar = element("div", { className: "bar" });
  const list = element("ul", { className: "targets" });
  card.targets.forEach(({ model, weight }, i) => {
    const className = `colour-${i % NUM_COLOURS}`;
    const percent = `${+((100 * weight) / total).toPrecision(3)}%`;
    const part = element("div", { className });
    part.style.width = percent;
    bar.append(part);
    list.append(element("li", {}, element("b", { className }, percent), " ", targetName(card, model)));
  });
  return card.targets.length > 1 ? [bar, list] : [list];
}

function targetName(card, model) {
  const isActive = model === card.id && card.digest;
  const [, name, digest] = isActive ? [model, model, card.digest] : (model.match(/^(.+)@([0-9a-f]{64})$/s) ?? []);
  if (!digest) return model;
  return element("code", { title: digest }, name === card.id ? short(digest) : `${name}@${short(digest)}`);
}

// Each name's strongest claim to a place on one replica.
function placesOn(replica) {
  return new Map(PLACES.flatMap((place) => replica[place[0]].map((name) => [name, place])));
}

function placeBadge(card, places) {
  if (!places.has(card.id)) return card.parent ? "–" : "";
  const [key, text, title] = places.get(card.id);
  return element("span", { className: `badge ${key}`, title }, text);
}

function trafficTexts({ id }, { requests, rates, latency }) {
  const numbers = [requests, rates].map((counts) => Math.round(counts.get(id) ?? 0).toLocaleString("en"));
  const { first_token, per_token } = latency.get(id) ?? {};
  return [...numbers, quantiles(first_token), quantiles(per_token)];
}

function quantiles({ p50, p95 } = {}) {
  if (p50 == null) return "–";
  const [scale, unit] = p95 < 0.1 ? [1000, "ms"] : [1, "s"];
  return `${+(p50 * scale).toPrecision(2)} / ${+(p95 * scale).toPrecision(2)} ${unit}`;
}

// On a narrow screen the table has no header, and each cell shows its own label.
function labelledCell(label, content) {
  const cell = element("td", {}, content);
  cell.dataset.label = label;
  return cell;
}
