// The server's API, and the timing of its answers. Nothing here touches the page.

export async function listModels(signal) {
  return (await (await call("v1/models", { signal })).json()).data;
}

/** What the server makes of a file, given as {url, page, password}: {kind, pages, picture}. */
export async function preview(request, signal) {
  return (await post("playground/preview", request, signal)).json();
}

/** Markdown as HTML in which nothing runs or loads. */
export async function render(text) {
  const response = await post("playground/render", { text }, AbortSignal.timeout(10_000));
  return (await response.json()).html;
}

/** Yields each piece of an answer, with the figures so far. Times are in milliseconds. */
export async function* streamChat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = { ...request, stream: true, stream_options };
  const start = performance.now();
  const response = await post("v1/chat/completions", body, signal);
  let first, last;
  for await (const { choices, usage, media, time } of events(response)) {
    const tokens = usage.completion_tokens;
    if (tokens !== last?.tokens) last = { tokens, time };
    // The rate leaves out all that came with the first token, whose time is the prompt's.
    if (!first?.tokens || first.time === last.time) first = last;
    yield {
      content: choices[0]?.delta.content ?? "",
      reasoning: choices[0]?.delta.reasoning ?? "",
      finishReason: choices[0]?.finish_reason,
      media,
      figures: {
        wait: first.time - start,
        rate:
          last === first ? null : (1000 * (last.tokens - first.tokens)) / (last.time - first.time),
        read: usage.prompt_tokens,
        written: tokens,
      },
    };
  }
}

/** The events of a document's conversion: its start, and then each page. */
export async function convert(request, signal) {
  const parts = { include_html: true, include_image_base64: true, include_blocks: false };
  return events(await post("v1/ocr", { ...request, ...parts, stream: true }, signal));
}

/** The events of a transcription. `fields` are those of the form. */
export async function transcribe(fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...fields, stream: true })) {
    if (value) body.append(name, value);
  }
  return events(await call("v1/audio/transcriptions", { method: "POST", body, signal }));
}

function post(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

async function call(path, options) {
  // fetch refuses a relative address if the page's own holds a user name and key.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error("The API key is wrong. Reload the page, and give the key as the password.");
  }
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { param: error?.param });
}

/** Yields the data of each server-sent event, with the time when it arrived. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection closed before the answer was complete.");
    const time = performance.now();
    const lines = value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const text = line.slice("data:".length).trim();
      if (text === "[DONE]") return;
      const data = JSON.parse(text);
      if (data.error) throw new Error(data.error.message);
      yield { ...data, time };
    }
  }
}
