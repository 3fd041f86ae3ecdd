// Polls the server, and shows its replicas.

import { $, call, count, element, session } from "./common.js";
import { compare } from "./compare.js";
import { showModels, tickedModels } from "./models.js";

const REFRESH_MS = 1000;

// The routes that have refused the current key, which are left alone until it changes.
let refusals = new Map();
let view = { cards: [], replicas: [], traffic: null };

async function get(path) {
  const known = refusals; // a late reply must not count against the next key
  if (known.has(path)) throw known.get(path);
  try {
    return await (await call(path)).json();
  } catch (error) {
    if (isRefusal(error)) known.set(path, error);
    throw error;
  }
}

const isRefusal = (error) => error?.status === 401 || error?.status === 403;

async function refresh() {
  const results = await Promise.allSettled(["v1/models", "v1/placement", "v1/traffic"].map(get));
  const [models, placement, totals] = results.map((result) => result.value);
  showProblem(results.find((result) => result.reason)?.reason);

  const lastCards = isRefusal(results[0].reason) ? [] : view.cards;
  const traffic = totals && trafficSince(view.traffic, totals);
  view = { cards: models?.data ?? lastCards, replicas: placement?.replicas ?? [], traffic };

  const rate = Math.round([...(traffic?.rates.values() ?? [])].reduce((a, b) => a + b, 0));
  const summary = [
    models && count(view.cards.length - 1, "adapter"),
    traffic && `${rate} tokens/s`,
    placement && `table ${placement.version[1]}`,
  ];
  $("base").textContent = view.cards[0]?.id ?? "";
  $("summary").textContent = summary.filter(Boolean).join(" · ");
  $("cluster").hidden = !placement;
  $("replicas").replaceChildren(...view.replicas.map(replicaCard));
  showModels(view);
}

// Turns the server's totals into maps by model, with each model's rate since the last poll.
function trafficSince(last, totals) {
  const time = performance.now();
  const byModel = (counts) => new Map(Object.entries(counts));
  const tokens = byModel(totals.generated_tokens);
  const rates = new Map();
  for (const [name, total] of last ? tokens : []) {
    rates.set(name, (Math.max(total - (last.tokens.get(name) ?? 0), 0) * 1000) / (time - last.time));
  }
  return { time, tokens, rates, requests: byModel(totals.requests), latency: byModel(totals.latency) };
}

function showProblem(error) {
  const needsKey = error?.status === 401 || (error?.status === 403 && session.key);
  $("problem").hidden = !error;
  $("unlock").hidden = !needsKey;
  if (needsKey) {
    $("problem").textContent = session.key ? "That key does not open all of this page." : "This server needs a key.";
  } else if (error) {
    $("problem").textContent = error.status ? error.message : "The server does not answer.";
  }
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function replicaCard(replica) {
  const { bytes, kv_bytes, adapter_bytes } = replica.pool;
  const share = (className, used) => {
    const bar = element("div", { className });
    bar.style.width = used ? `max(${(100 * used) / bytes}%, 3px)` : 0;
    return bar;
  };
  const totals = [count(replica.shards.length, "shard"), count(replica.requests, "request")];
  totals.push(count(replica.loads, "load"), count(replica.evictions, "eviction"));
  return element(
    "article",
    {},
    element("h3", {}, replica.id),
    element("div", { className: "bar" }, share("adapters", adapter_bytes), share("kv", kv_bytes)),
    element(
      "p",
      {},
      element("span", { className: "adapters" }, `${size(adapter_bytes)} adapters`),
      " and ",
      element("span", { className: "kv" }, `${size(kv_bytes)} KV`),
      ` of ${size(bytes)}`,
    ),
    element("p", {}, `${replica.running} running, ${replica.waiting} waiting`),
    element("p", { className: "quiet" }, totals.join(" · ")),
  );
}

$("compare").onsubmit = (event) => {
  event.preventDefault();
  compare(tickedModels(view.cards));
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  session.key = $("key").value.trim();
  refusals = new Map();
};
$("filter").oninput = () => showModels(view);

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}
poll();
