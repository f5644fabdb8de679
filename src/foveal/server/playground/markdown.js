// An answer's Markdown, as it streams. The server renders it a few times a second, and what has
// come since is shown as plain text. So no token waits, and none is lost if the server goes away.

import { render } from "./api.js";
import { $, copy, fromTemplate } from "./dom.js";

const MAX_CHARACTERS = 100_000; // The server's limit.
const PAUSE = { least: 200, most: 3000, factor: 40 }; // In ms, and in times the last render.
const HOLDS_TEXT = "p, ul, ol, li, blockquote, pre, .code, h1, h2, h3, h4, h5, h6";

export class Markdown {
  #element;
  #tail = Object.assign(document.createElement("span"), { className: "tail" });
  #text = "";
  #rendered = ""; // The start of the text, which the blocks show.
  #blocks = []; // {source, node}
  #isFollowing = false;

  constructor(element) {
    this.#element = element;
    element.append(this.#tail);
  }

  /** Shows a text that begins with the last one. */
  async show(text) {
    this.#text = text;
    this.#showTail();
    if (this.#isFollowing) return;
    this.#isFollowing = true;
    // The pauses grow with the answer, so that rendering takes little from the model.
    for (let asked = ""; asked !== this.#text; ) {
      const start = Date.now();
      asked = this.#text;
      await this.finish(asked);
      const pause = Math.max(PAUSE.least, PAUSE.factor * (Date.now() - start));
      await new Promise((resolve) => setTimeout(resolve, Math.min(pause, PAUSE.most)));
    }
    this.#isFollowing = false;
  }

  /** Renders a text now. */
  async finish(text) {
    this.#text = text;
    this.#showTail();
    const start = text.slice(0, MAX_CHARACTERS);
    if (start === this.#rendered) return;
    const html = await render(start).catch(() => null);
    if (html === null || start.length <= this.#rendered.length) return;
    this.#rendered = start;
    this.#tail.remove();
    this.#replace(html);
    this.#showTail();
  }

  /** Blocks that have not changed stay, and so does a selection in them. */
  #replace(html) {
    const nodes = [...parsed(html).childNodes];
    const old = this.#blocks;
    this.#blocks = nodes.map((node, place) => {
      const source = node.outerHTML ?? node.textContent;
      if (source === old[place]?.source) return old[place];
      const block = { source, node: equipped(node) };
      if (old[place]) old[place].node.replaceWith(block.node);
      else this.#element.append(block.node);
      return block;
    });
    for (const { node } of old.slice(nodes.length)) node.remove();
  }

  #showTail() {
    this.#tail.remove();
    let holder = this.#element;
    while (holder.lastElementChild?.matches(HOLDS_TEXT)) holder = holder.lastElementChild;
    // Rendering drops the space at the end, except in code.
    const shown = holder.matches("pre") ? this.#rendered : this.#rendered.trimEnd();
    const rest = this.#text.slice(shown.length);
    this.#tail.textContent = rest.trim() && (shown ? rest : rest.trimStart());
    holder.append(this.#tail);
  }
}

/** Shows HTML that the server has sanitized. */
export function showHtml(element, html) {
  element.replaceChildren(...[...parsed(html).childNodes].map(equipped));
}

function parsed(html) {
  return Object.assign(document.createElement("template"), { innerHTML: html }).content;
}

/** Links open in a new tab, and code gets a button that copies it. */
function equipped(node) {
  const holder = new DocumentFragment();
  holder.append(node);
  for (const link of holder.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", title: link.href });
  }
  for (const code of holder.querySelectorAll("pre")) {
    const frame = fromTemplate("#code");
    const button = $("button", frame);
    button.onclick = () => copy(code.textContent.replace(/\n$/, ""), button);
    code.replaceWith(frame);
    frame.append(code);
  }
  return holder.firstChild;
}
