// Names and replies are other people's text: they reach the page only as text nodes.

const REFRESH_MS = 1000;
const MAX_ROWS = 100;
const FIRST_TICKED = 4;

const $ = (id) => document.getElementById(id);
const rows = new Map();
let key = "";
let ticked = null;
let view = { names: [], replicas: [], traffic: null, rates: new Map(), time: 0 };
let comparison = new AbortController();

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

const get = async (path) => (await call(path)).json();

async function refresh() {
  const results = await Promise.allSettled(["v1/models", "v1/placement", "v1/traffic"].map(get));
  const [models, placement, totals] = results.map((result) => result.value);
  showProblem(results.find((result) => result.reason)?.reason);

  const time = performance.now();
  const traffic = totals && {
    requests: new Map(Object.entries(totals.requests)),
    tokens: new Map(Object.entries(totals.generated_tokens)),
  };
  const rates = new Map();
  for (const [name, tokens] of (view.traffic && traffic?.tokens) || []) {
    rates.set(name, (Math.max(tokens - (view.traffic.tokens.get(name) ?? 0), 0) * 1000) / (time - view.time));
  }
  const names = models?.data.map((model) => model.id) ?? view.names;
  view = { names, replicas: placement?.replicas ?? [], traffic, rates, time };
  if (models) ticked ??= new Set(names.slice(0, FIRST_TICKED));

  const rate = Math.round([...rates.values()].reduce((a, b) => a + b, 0));
  $("base").textContent = names[0] ?? "";
  $("summary").textContent = placement
    ? `${count(names.length - 1, "adapter")} · ${rate} tokens/s · table ${placement.version[1]}`
    : "";
  $("replicas").replaceChildren(...view.replicas.map(replicaCard));
  showModels();
}

function showProblem(error) {
  $("problem").hidden = !error;
  $("unlock").hidden = error?.status !== 401;
  if (!error) return;
  const needsKey = key ? "That key does not open all of this page." : "This server needs a key.";
  $("problem").textContent =
    error.status === 401 ? needsKey : error.status ? error.message : "The server does not answer.";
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
    element("div", { className: "pool" }, share("adapters", adapter_bytes), share("kv", kv_bytes)),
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

function showModels() {
  const headings = ["Model", ...view.replicas.map((replica) => replica.id), "Requests", "Tokens", "Tokens/s"];
  $("columns").replaceChildren(...headings.map((heading) => element("th", { scope: "col" }, heading)));

  const places = view.replicas.map(
    ({ resident, pinned }) =>
      new Map([...resident.map((name) => [name, "resident"]), ...pinned.map((name) => [name, "pinned"])]),
  );
  const wanted = $("filter").value.toLowerCase();
  const matching = view.names.filter((name) => name.toLowerCase().includes(wanted));
  if (matching.length > MAX_ROWS) {
    const matters = (name) => ticked.has(name) || places.some((place) => place.has(name));
    matching.sort((a, b) => matters(b) - matters(a));
  }
  const shown = matching.slice(0, MAX_ROWS).map((name) => modelRow(name, places));
  // Rows stay in place when they can, so that a checkbox keeps the focus.
  const body = $("models");
  if (shown.length !== body.rows.length || shown.some((row, i) => row !== body.rows[i])) {
    body.replaceChildren(...shown);
  }
  $("more").hidden = matching.length <= MAX_ROWS;
  $("more").textContent = `${count(matching.length - MAX_ROWS, "more adapter")}. Filter by name to see them.`;
}

function modelRow(name, places) {
  if (!rows.has(name)) {
    const onchange = ({ target }) => (target.checked ? ticked.add(name) : ticked.delete(name));
    const box = element("input", { type: "checkbox", checked: ticked.has(name), onchange });
    rows.set(name, element("tr", {}, element("th", { scope: "row" }, element("label", {}, box, name))));
  }
  const row = rows.get(name);
  const badges = places.map((place) => {
    const state = place.get(name);
    return element("span", { className: state ?? "quiet" }, state ?? (name === view.names[0] ? "base" : "–"));
  });
  const numbers = [view.traffic?.requests, view.traffic?.tokens, view.rates].map((counts) =>
    view.traffic ? Math.round(counts.get(name) ?? 0).toLocaleString("en") : "",
  );
  while (row.cells.length > 1) row.deleteCell(-1);
  row.append(...[...badges, ...numbers].map((content) => element("td", {}, content)));
  return row;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const frames = (rest + read.value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.slice("data: ".length))) {
      if (data !== "[DONE]") yield JSON.parse(data);
    }
  }
}

async function answer(model, signal) {
  const text = element("p", { className: "answer" });
  const note = element("p", { className: "quiet" });
  $("answers").append(element("article", {}, element("h3", {}, model), text, note));

  const prompt = $("prompt").value;
  const chat = $("chat").checked;
  const body = JSON.stringify({
    model,
    ...(chat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
    max_tokens: $("tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const began = performance.now();
  try {
    const response = await call(chat ? "v1/chat/completions" : "v1/completions", { method: "POST", body, signal });
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      text.append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      if (usage) note.textContent = `${count(usage.completion_tokens, "token")} in ${seconds} s`;
    }
  } catch (error) {
    Object.assign(note, { className: "failed", textContent: error.message });
  }
}

$("compare").onsubmit = (event) => {
  event.preventDefault();
  comparison.abort();
  comparison = new AbortController();
  const models = view.names.filter((name) => ticked.has(name));
  $("answers").replaceChildren(models.length ? "" : "Tick a model first.");
  for (const model of models) answer(model, comparison.signal);
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
};
$("filter").oninput = showModels;

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, REFRESH_MS);
  }
}
poll();
