// The server's API, and the timing of its answers. Nothing here touches the page.

export async function servedModel() {
  const { data } = await (await call("v1/models")).json();
  return data[0];
}

/** What the server makes of a file: {kind, pages, picture}. It throws if the model cannot take it. */
export async function preview(url) {
  return (await post("playground/preview", { url })).json();
}

/** A document model's answer about a picture, as HTML in which nothing runs or loads. */
export async function render(text, url) {
  return (await (await post("playground/render", { text, url })).json()).html;
}

/** Yields each piece of an answer, with the figures so far. Times are in milliseconds. */
export async function* streamChat(request, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = { ...request, stream: true, stream_options };
  const start = performance.now();
  const response = await post("v1/chat/completions", body, signal);
  let first, last;
  for await (const { data, time } of events(response.body)) {
    if (data === "[DONE]") return;
    const { error, choices, usage, media } = JSON.parse(data);
    if (error) throw new Error(error.message);
    const tokens = usage.completion_tokens;
    if (tokens !== last?.tokens) last = { tokens, time };
    // The rate leaves out all that came with the first token, whose time is the prompt's.
    if (!first?.tokens || first.time === last.time) first = last;
    yield {
      content: choices[0]?.delta.content,
      reasoning: choices[0]?.delta.reasoning,
      finishReason: choices[0]?.finish_reason,
      media,
      usage,
      timeToFirstToken: first.time - start,
      tokensPerSecond:
        last === first ? null : (1000 * (last.tokens - first.tokens)) / (last.time - first.time),
    };
  }
  throw new Error("The connection closed before the answer was complete.");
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
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

/** Yields the data of each server-sent event, and when it arrived. */
async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    // A broken connection ends the events too: the caller misses their closing mark.
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const time = performance.now();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield { data: line.slice("data:".length).trim(), time };
    }
  }
}
