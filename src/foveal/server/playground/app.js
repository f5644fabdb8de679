// The page: a draft, the conversation, and the controls.

import { servedModel, streamChat } from "./api.js";
import { contentPart, picture, readFile, withFileName } from "./files.js";
import { $, fromTemplate, showEnding, showPage, showPiece, showQuestion } from "./view.js";

const message = $("#message");
const settings = $("#settings");

let model = null;
let attached = [];
let turns = []; // {text, files, answer, finishReason, isPage, media}, and its last figures
let running = null; // the AbortController of the answer under way
let following = true; // whether the conversation scrolls as it grows

// The draft

async function attach(blobs) {
  if (document.body.matches(".no-vision")) return showError("This model reads no images.");
  const files = blobs.map(readFile);
  showError("");
  setAttached([...attached, ...files]);
  await Promise.all(files.map((file) => file.ready));
  const refused = attached.filter((file) => file.problem);
  if (!refused.length) return;
  setAttached(attached);
  showError(refused.map((file) => file.problem).join("\n"));
}

function setAttached(files) {
  attached = files.filter((file) => !file.problem);
  $("#attachments").replaceChildren(...attached.map(removable));
  updateControls();
  message.focus();
}

function removable(file) {
  const item = fromTemplate("#attachment");
  item.prepend(picture(file));
  $("button", item).title = `Remove ${file.name}`;
  $("button", item).onclick = () => {
    setAttached(attached.filter((other) => other !== file));
    showError("");
  };
  return item;
}

function write(...texts) {
  message.value = texts.filter(Boolean).join("\n");
  updateControls();
  message.focus();
}

/** Puts a turn back in the draft, ahead of whatever was written meanwhile. */
function takeBack({ text, files }) {
  turns.pop();
  write(text, message.value);
  setAttached([...files, ...attached]);
}

// The conversation

async function send() {
  if (running || $("#send").disabled) return;
  if (!settings.checkValidity()) {
    settings.togglePopover(true);
    return settings.reportValidity();
  }
  const turn = { text: message.value, files: attached, answer: null };
  const view = showQuestion(turn);
  const { signal } = (running = new AbortController());
  turns.push(turn);
  message.value = "";
  setAttached([]);
  showError("");
  $("#announcement").textContent = "Waiting for the answer.";
  following = true;

  try {
    // The server may have restarted with another model.
    await Promise.all([loadModel(), ...turn.files.map((file) => file.ready)]);
    turn.isPage = Boolean(model.ocr_prompt) && turn.files.length === 1;
    for await (const piece of streamChat(request(), signal)) {
      turn.answer = (turn.answer ?? "") + (piece.content ?? "");
      turn.reasoning = (turn.reasoning ?? "") + (piece.reasoning ?? "");
      turn.finishReason ??= piece.finishReason;
      turn.media ??= piece.media;
      turn.figures = piece;
      showPiece(view, piece);
    }
  } catch (error) {
    turn.finishReason = signal.aborted ? "abort" : "error";
    if (!signal.aborted) showError(explained(error.message));
    if (!turn.answer && !turn.reasoning) turn.answer = null;
  }
  running = null;
  updateControls();
  if (!turns.includes(turn)) return; // The user started over.
  if (turn.answer === null) {
    view.remove();
    return takeBack(turn);
  }
  $("#announcement").textContent = showEnding(view, turn);
  if (turn.isPage) showPage(view, turn);
}

/** A document model takes each page afresh. */
function context() {
  return turns.slice(Math.max(0, turns.findLastIndex((turn) => turn.isPage)));
}

/** The settings apply to earlier turns too, so low detail can shorten a whole conversation. */
function request() {
  const { system, temperature, maxTokens, detail } = Object.fromEntries(new FormData(settings));
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const { text, files, answer, isPage } of context()) {
    const parts = files.map((file) => contentPart(file, detail));
    if (text || isPage) parts.push({ type: "text", text: text || model.ocr_prompt || "" });
    messages.push({ role: "user", content: files.length ? parts : text });
    if (answer !== null) messages.push({ role: "assistant", content: answer });
  }
  const number = (value) => (value ? Number(value) : undefined);
  return {
    model: model.id,
    messages,
    temperature: number(temperature) ?? (turns.at(-1).isPage ? 0 : undefined),
    max_tokens: number(maxTokens),
  };
}

/** The server's own words are about the API's fields, which this page does not show. */
function explained(error) {
  const files = context().flatMap((turn) => turn.files);
  if (!error.includes("maximum context length")) return withFileName(error, files);
  const remedies = [
    "shorten the message",
    files.length && "remove a file, set Image detail to Low",
    settings.maxTokens.value && "lower Max tokens",
  ];
  const tokens = model.max_model_len;
  const list = remedies.filter(Boolean).join(", ");
  return `This is too much for the model's ${tokens} tokens: ${list}, or start over.`;
}

async function loadModel() {
  model = await servedModel();
  $("#model").textContent = model.id;
  $("#model").title = `${model.id}, with a context of ${model.max_model_len} tokens`;
  document.body.classList.toggle("no-vision", !model.input_modalities.includes("image"));
  document.body.classList.toggle("documents", Boolean(model.ocr_prompt));
  $("#ocr-prompt").textContent = model.ocr_prompt ?? "";
}

// Reload and Back. The tab keeps the chat, so it is gone when the tab is closed.

/** Returns whether everything was kept. Large files are over the browser's quota. */
function save() {
  const plain = (state) => JSON.stringify(state, (key, v) => (key === "ready" ? undefined : v));
  const files = [...attached, ...turns.flatMap((turn) => turn.files)];
  try {
    sessionStorage.removeItem("foveal.chat");
    sessionStorage["foveal.form"] = plain([message.value, [...new FormData(settings)]]);
    if (!files.every((file) => file.picture)) return false;
    sessionStorage["foveal.chat"] = plain([turns, attached]);
    return true;
  } catch {
    return !turns.length && !attached.length;
  }
}

function restore() {
  const [text, values] = JSON.parse(sessionStorage["foveal.form"] ?? '["", []]');
  for (const [name, value] of values) settings[name].value = value;
  message.value = text;
  [turns, attached] = JSON.parse(sessionStorage["foveal.chat"] ?? "[[], []]");
  setAttached(attached);
  if (turns.at(-1)?.answer === null) takeBack(turns.at(-1));
  for (const turn of turns) {
    const view = showQuestion(turn);
    showPiece(view, { ...turn.figures, content: turn.answer, reasoning: turn.reasoning });
    turn.finishReason ??= "abort";
    showEnding(view, turn);
    if (turn.isPage) showPage(view, turn);
  }
}

// The controls

/** Keeps the end in view as text and images arrive, unless the reader has scrolled back. */
function followTheEnd(scroller) {
  let previousTop = 0;
  scroller.onscroll = () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < 4) following = true;
    else if (scrollTop < previousTop) following = false;
    previousTop = scrollTop;
  };
  scroller.onclick = () => {
    if (!running) following = false; // Unfolding finished reasoning must not move the page.
  };
  const observer = new ResizeObserver(() => {
    if (following && turns.length) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(scroller);
  observer.observe($("#turns"));
}

function showError(text) {
  $("#error").textContent = text;
}

function updateControls() {
  if (document.activeElement === $("#stop") && !running) message.focus();
  $("#send").disabled = !message.value.trim() && !attached.length;
  $("#send").hidden = Boolean(running);
  $("#stop").hidden = !running;
}

message.oninput = updateControls;
message.onkeydown = (event) => {
  // Safari ends a composition before its last key arrives, and marks that key only by this code.
  if (event.isComposing || event.keyCode === 229) return;
  if (event.key === "Enter" && !event.shiftKey) {
    event.preventDefault();
    send();
  }
};
document.onkeydown = ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing && !settings.matches(":popover-open")) running?.abort();
};
$("#composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("#stop").onclick = ({ detail }) => {
  if (detail < 2) running?.abort(); // It takes Send's place, and so a double click's second half.
};
$("#restart").onclick = () => {
  if (turns.length && !confirm("Start over? This conversation will be lost.")) return;
  running?.abort();
  turns = [];
  $("#turns").replaceChildren();
  $("#announcement").textContent = "Started over.";
  showError("");
  message.focus();
};
for (const suggestion of $("#suggestions").children) {
  suggestion.onclick = () => write(message.value, suggestion.textContent);
}

$("#pick").onclick = () => $("#picker").click();
$("#picker").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = ""; // Otherwise the same file could not be picked again.
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with the text, which is what is meant.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
};
document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = (event) => {
  if (!event.relatedTarget) document.body.classList.remove("dropping");
};
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};

document.onvisibilitychange = save; // A phone may drop a hidden tab with no further event.
onbeforeunload = (event) => {
  if (!save()) event.preventDefault();
};
onfocus = () => loadModel().catch(() => {});

followTheEnd($("#scroller"));
loadModel().catch((error) => showError(error.message));
restore(); // It focuses the message. An autofocus attribute would race with that.
