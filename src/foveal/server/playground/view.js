// How a turn is shown. Strings enter it as text, but for HTML that the server has sanitized.

import { $, copy, download, fromTemplate } from "./dom.js";
import { card, pictureOfPage } from "./files.js";
import { Markdown, showHtml } from "./markdown.js";

const ENDINGS = {
  abort: "Stopped.",
  error: "The answer broke off here.",
  length: "Cut off: the answer reached max tokens or the end of the context.",
};
const EMPTY = {
  chat: "The answer is empty.",
  convert: "No text was found.",
  transcribe: "No speech was found.",
};
const FORMATS = { wait: duration, took: duration, rate: (rate) => rate.toFixed(1) };

export class TurnView {
  element = fromTemplate("#turn");
  #turn;
  #answer;

  constructor(turn) {
    this.#turn = turn;
    this.#answer = new Markdown(this.#part(".answer"));
    this.#part(".files").append(...turn.files.map(card));
    this.#part(".question").textContent = turn.text;
    this.#part(".copy").onclick = () => copy(turn.answer.trim(), this.#part(".copy"));
    this.#part(".save").onclick = () => download(...asDocument(turn));
  }

  /** Says what the answer waits for, until it starts. */
  wait(reason) {
    this.#part(".ending").textContent = reason;
  }

  update() {
    this.#showParts();
    if (this.#turn.task === "chat") this.#answer.show(this.#turn.answer);
  }

  /** Returns what a screen reader should hear: the answer once and whole, not token by token. */
  async finish() {
    const { task, answer, finishReason, notes } = this.#turn;
    const ending = ENDINGS[finishReason] ?? (answer.trim() ? "" : EMPTY[task]);
    this.#showParts();
    this.#part(".ending").textContent = [ending, ...notes].join(" ").trim();
    this.#part(".copy").hidden = this.#part(".save").hidden = !answer.trim();
    if (task === "chat") await this.#answer.finish(answer);
    this.element.removeAttribute("aria-busy");
    const heard = this.#part(task === "convert" ? ".figures" : ".answer").innerText;
    return `${heard} ${this.#part(".ending").textContent}`;
  }

  #showParts() {
    const { task, model, answer, reasoning, pages, files, figures } = this.#turn;
    this.wait("");
    this.element.dataset.task = task;
    extend(this.#part(".reasoning"), reasoning);
    this.#part("details").hidden = !reasoning.trim();
    if (task === "transcribe") this.#part(".tail").textContent = answer.trim();
    const sheets = this.#part(".sheets");
    sheets.append(...pages.slice(sheets.children.length).map((page) => sheet(page, files[0])));
    this.#part(".author").textContent = model.split("/").at(-1);
    for (const slot of this.element.querySelectorAll(".figures b")) {
      const figure = figures[slot.className] ?? null;
      slot.parentElement.hidden = figure === null;
      if (figure !== null) slot.textContent = (FORMATS[slot.className] ?? String)(figure);
    }
  }

  #part(selector) {
    return $(selector, this.element);
  }
}

/** A converted page beside its original, which is drawn when it comes into view. */
function sheet({ index, html, problems }, file) {
  const view = fromTemplate("#sheet");
  const original = $("img", view);
  $("h3", view).textContent = original.alt = `Page ${index + 1}`;
  $(".problems", view).textContent = problems.join(" ");
  showHtml($(".markdown", view), html ?? "");
  const observer = new IntersectionObserver(async (entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    try {
      original.src = await pictureOfPage(file, index);
    } catch (error) {
      original.alt = `The original cannot be shown: ${error.message}`;
    }
  });
  observer.observe(view);
  return view;
}

/** The name and the text of the file that an answer is saved as. Its figures go inside it. */
function asDocument({ task, files, answer, pages }) {
  const name = task === "chat" ? "answer" : files[0].name.replace(/\.[^.]*$/, "");
  const figures = new Map(pages.flatMap((page) => page.images).map((i) => [i.id, i.image_base64]));
  const text = answer.replace(/\]\(([^()]+)\)/g, (all, id) => `](${figures.get(id) ?? id})`);
  return [`${name}.${task === "transcribe" ? "txt" : "md"}`, `${text.trim()}\n`];
}

/** Appends without rewriting, so that a selection survives. */
function extend(element, text) {
  const rest = text.trimStart().slice(element.textContent.length);
  if (rest) element.append(rest);
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`;
}
