// Sends one prompt to several models, and streams their answers side by side.

import { $, call, count, element, short } from "./common.js";

let comparison = new AbortController();

export function compare(models) {
  comparison.abort();
  comparison = new AbortController();
  $("answers").replaceChildren(models.length ? "" : "Tick a model first.");
  for (const model of models) answer(model, comparison.signal);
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
    const digest = response.headers.get("X-Adapter-Digest");
    const version = digest ? ` · ${short(digest)}` : "";
    for await (const { error, choices, usage } of events(response)) {
      if (error) throw new Error(error.message);
      text.append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      if (usage) note.textContent = `${count(usage.completion_tokens, "token")} in ${seconds} s${version}`;
    }
  } catch (error) {
    Object.assign(note, { className: "failed", textContent: error.message });
  }
}
