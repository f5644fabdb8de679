// How a turn is shown. Strings enter it as text, but for a page that the server has sanitized.

import { render } from "./api.js";
import { picture } from "./files.js";

export const $ = (selector, root = document) => root.querySelector(selector);
export const fromTemplate = (selector) => $(selector).content.firstElementChild.cloneNode(true);

const ENDINGS = {
  abort: "Stopped.",
  error: "The answer broke off here.",
  length: "Cut off: the answer reached max tokens or the end of the context.",
};

export function showQuestion({ text, files }) {
  const view = fromTemplate("#turn");
  $(".images", view).append(...files.map(picture));
  $(".question", view).textContent = text;
  $("#turns").append(view);
  return view;
}

export function showPiece(view, piece) {
  const { content, reasoning, usage, timeToFirstToken, tokensPerSecond } = piece;
  extend($(".reasoning", view), reasoning);
  extend($(".answer", view), content);
  $("details", view).hidden = !$(".reasoning", view).hasChildNodes();
  const figures = {
    ".wait": duration(timeToFirstToken),
    ".rate": tokensPerSecond?.toFixed(1),
    ".read": usage.prompt_tokens,
    ".written": usage.completion_tokens,
  };
  for (const [selector, figure] of Object.entries(figures)) {
    $(selector, view).textContent = figure;
    $(selector, view).parentElement.hidden = figure === undefined;
  }
}

/** Returns what a screen reader should hear: the answer once and whole, not token by token. */
export function showEnding(view, { finishReason, files, media }) {
  const answer = $(".answer", view).textContent;
  const ending = ENDINGS[finishReason] ?? (answer ? "" : "The answer is empty.");
  const parts = files.filter((file) => file.of);
  const notes = parts.map(({ name, of }) => `Only page 1 of the ${of} in ${name} was read.`);
  if (notes.length) notes.push("The command foveal ocr reads every page.");
  notes.push(...omissions(files, media));
  $(".ending", view).textContent = [ending, ...notes].join(" ").trim();
  view.removeAttribute("aria-busy");
  return `${answer} ${$(".ending", view).textContent}`;
}

/** What the model did not get of a turn's files. Theirs are the last reports of the chat's media. */
function omissions(files, media = []) {
  const names = files.flatMap(({ name, pages }) => Array(pages || 1).fill(name));
  return names.flatMap((name, place) => {
    const report = media.at(place - names.length);
    if (report?.omitted_audio) return `The model does not hear the soundtrack of ${name}.`;
    return report?.omitted_frames ? `The model sees only the first frame of ${name}.` : [];
  });
}

/** Puts a document model's answer beside the original, and folds its source away. */
export async function showPage(view, { answer, files: [file] }) {
  let html;
  try {
    html = await render(answer, file.picture);
  } catch (error) {
    return $(".ending", view).append(` The page cannot be drawn: ${error.message}`);
  }
  const pair = fromTemplate("#pages");
  $(".rendered", pair).innerHTML = html;
  $(".pair", pair).prepend(...$(".images", view).children);
  $(".answer", view).before(pair);
  $("details", pair).append($(".answer", view));
}

/** Appends without rewriting, so that a selection survives. */
function extend(element, text) {
  const shown = element.hasChildNodes() ? text : text?.trimStart();
  if (shown) element.append(shown);
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`;
}
